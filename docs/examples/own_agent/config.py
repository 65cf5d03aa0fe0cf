"""Tasks, a reward and a config for agent.py."""

import re
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

import hs_jax


async def ends_on_the_sum(
    task: hs_jax.Task, sandbox: hs_jax.Sandbox, transcript: Sequence[hs_jax.Message]
) -> hs_jax.Grade:
    numbers = re.findall(r"\d+", transcript[-1].content)
    return hs_jax.Grade(float(numbers[-1:] == [task.metadata["sum"]]))


class Sums:
    name = "sums"

    def __init__(self, argument: str) -> None:
        self.pairs = {f"{a}+{b}": a + b for a in range(1, 10) for b in range(1, 10)}

    def ids(self) -> list[str]:
        return list(self.pairs)

    def load(self, task_id: str) -> hs_jax.Task:
        prompt = f"What is {task_id.replace('+', ' + ')}?"
        return hs_jax.Task(task_id, prompt, ends_on_the_sum, metadata={"sum": str(self.pairs[task_id])})


def get_config() -> ConfigDict:
    config = hs_jax.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.harnesses.train = str(Path(__file__).with_name("agent.toml"))
    config.tasks.train = f"{__file__}:Sums"
    config.train.steps = 10
    config.train.tasks_per_step = 4
    config.rollout.group_size = 4
    config.rollout.max_turns = 3
    config.rollout.max_new_tokens = 24
    config.rollout.max_prompt_tokens = config.rollout.max_response_tokens = 256
    config.optimizer.learning_rate = 1e-5
    return config
