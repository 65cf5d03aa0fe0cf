import zlib

import hs_jax


def reward(completion):
    return zlib.crc32(completion.encode()) % 100 / 100


def get_config():
    tasks = {"model.path": "parent", "tasks.train": "rows.jsonl", "tasks.grader": "config.py:reward"}
    sizes = {"train.steps": 1, "train.tasks_per_step": 2, "train.row_tokens": 256, "rollout.group_size": 2}
    limits = {"rollout.max_turns": 1, "rollout.max_new_tokens": 4, "rollout.max_prompt_tokens": 200}
    limits |= {"rollout.max_response_tokens": 56, "engine.cache_gb": 0.05, "engine.max_batch": 1}
    rest = {"harnesses.train": "base", "harnesses.wording": "terse", "optimizer.learning_rate": 1e-3}
    return hs_jax.load_config("base", tasks | sizes | limits | rest | {"checkpoint.keep": 1})
