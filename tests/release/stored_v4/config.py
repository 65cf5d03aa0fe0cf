import hs_jax


def get_config():
    tasks = {"model.path": "model", "tasks.train": "page", "tasks.grader": "reply_hash", "harnesses.train": "v0n0a2k0"}
    sizes = {"train.steps": 1, "train.tasks_per_step": 1, "train.row_tokens": 1024, "rollout.group_size": 2}
    limits = {"rollout.max_turns": 2, "rollout.max_new_tokens": 4, "rollout.max_prompt_tokens": 768}
    limits |= {"rollout.max_response_tokens": 256, "engine.cache_gb": 0.05, "engine.max_batch": 1}
    return hs_jax.load_config("base", tasks | sizes | limits | {"optimizer.learning_rate": 1e-3, "checkpoint.keep": 1})
