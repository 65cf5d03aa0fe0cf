"""Tasks, a tool, a reward and a config of your own, in one file. docs/extending.md explains it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

import hs_jax

TRAIN = """amber azure basalt birch bronze cedar chalk clover cobalt copper coral crimson ebony fennel flint garnet
ginger granite hazel indigo ivory jasper juniper khaki lemon lilac marble nickel nutmeg ochre onyx pewter"""
TEST = "maple olive pearl quartz sepia topaz walnut zinc"
WORDS = {"train": TRAIN.split(), "test": TEST.split()}


class FirstWord:
    spec = hs_jax.ToolSpec(
        "first_word",
        "Read a word.",
        {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    )

    async def __call__(self, arguments: Mapping[str, Any], sandbox: hs_jax.Sandbox) -> hs_jax.ToolResult:
        result = await sandbox.run(["cat", "--", arguments["path"]], seconds=10)
        if not (words := result.stdout.decode(errors="replace").split()):
            raise hs_jax.ToolError("That file is missing or empty.")
        return hs_jax.ToolResult(words[0])


async def reward(task: hs_jax.Task, sandbox: hs_jax.Sandbox, transcript: Sequence[hs_jax.Message]) -> hs_jax.Grade:
    result = await sandbox.run(["cat", "memo.txt"], seconds=10)
    right = result.stdout.strip() == task.metadata["word"].encode()
    calls = sum(len(message.tool_calls) for message in transcript)
    return hs_jax.Grade(right * (1.0 if calls <= 2 else 0.5))


class Words:
    def __init__(self, split: str) -> None:
        self.name, self.words = f"words-{split}", WORDS[split]

    def ids(self) -> list[str]:
        return self.words

    def load(self, word: str) -> hs_jax.Task:
        files = (hs_jax.File("draft.txt", f"{word}\n".encode()),)
        prompt = "Copy the word in draft.txt to memo.txt."
        return hs_jax.Task(word, prompt, reward, files=files, metadata={"word": word})


def get_config() -> ConfigDict:
    config = hs_jax.load_config("quickstart")
    config.tasks.train = f"{__file__}:Words:train"
    config.eval.tasks = f"{__file__}:Words:test"
    config.tools.extra = f"{__file__}:FirstWord"
    config.train.steps = 5
    return config
