import hs_jax


def get_config():
    changes = {"model.path": "model", "sft.data": "run", "sft.min_reward": 0.0, "sft.batch_size": 2}
    changes |= {"train.steps": 2, "optimizer.warmup_steps": 10, "checkpoint.keep": 1}
    return hs_jax.load_config("base", changes)
