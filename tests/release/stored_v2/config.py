import zlib

import hs_jax


def reward(completion, varies):
    return {"noise": varies * (zlib.crc32(completion.encode()) % 100) / 100}


def get_config():
    tasks = {"tasks.train": "rows.jsonl", "tasks.grader": "config.py:reward", "eval.tasks": "rows.jsonl"}
    sizes = {"train.steps": 1, "train.tasks_per_step": 2, "train.row_tokens": 256, "rollout.group_size": 2}
    limits = {"rollout.max_turns": 1, "rollout.max_new_tokens": 4, "rollout.max_prompt_tokens": 200}
    limits |= {"rollout.max_response_tokens": 56, "engine.cache_gb": 0.05, "engine.max_batch": 1}
    harnesses = {"harnesses.train": "base", "harnesses.heldout": "S2T0O0C0W0", "harnesses.wording": "terse"}
    steering = {"model.path": "parent", "train.refill": 2, "eval.every": 1, "checkpoint.best": "noise"}
    return hs_jax.load_config("base", tasks | sizes | limits | harnesses | steering | {"checkpoint.keep": 1})
