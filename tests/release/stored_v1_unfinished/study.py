import hs_jax


def get_config():
    changes = {"model.path": "model", "tasks.train": "builtin:train:copy:size=8", "tasks.grader": "reply_hash"}
    changes |= {"harnesses.train": "S0T0O0C0W0,S1T1O1C1W1", "harnesses.heldout": "S2T2O2C2W2", "eval.limit": 8}
    changes |= {"optimizer.learning_rate": 0.01, "checkpoint.every": 2, "checkpoint.keep": 1}
    changes |= {"train.steps": 1, "train.tasks_per_step": 2, "rollout.group_size": 2}
    changes |= {"rollout.max_turns": 1, "rollout.max_new_tokens": 4, "engine.max_batch": 1}
    return hs_jax.load_config("quickstart", changes)


def get_study():
    return {"seeds": [0, 1], "arms": {"untrained": {"command": "eval"}, "trained": {"against": "untrained"}}}
