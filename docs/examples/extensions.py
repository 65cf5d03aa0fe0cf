"""Small examples of the extension points. docs/extending.md gives the config key for each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import hs_jax


class WordCount:
    """A tool. It appears under every harness, renamed at T2."""

    spec = hs_jax.ToolSpec(
        "word_count",
        "Count the words in a file.",
        {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    )

    async def __call__(self, arguments: Mapping[str, Any], sandbox: hs_jax.Sandbox) -> hs_jax.ToolResult:
        result = await sandbox.run(["wc", "-w", "--", arguments["path"]], seconds=10)
        if result.exit_code != 0:
            raise hs_jax.ToolError(result.stderr.decode(errors="replace"))
        return hs_jax.ToolResult(result.stdout.decode(errors="replace").split()[0])


def house_rule(blueprint: hs_jax.Blueprint) -> hs_jax.Blueprint:
    """A component, applied after the five built-in ones."""
    return dataclasses.replace(blueprint, system=(*blueprint.system, "Never delete a file."))


class OneShot:
    """A harness: the model's only reply is run as a shell script."""

    async def run(self, session: hs_jax.Session) -> hs_jax.Status:
        reply = await session.chat.complete([hs_jax.Message("user", f"Reply with a bash script. {session.prompt}")])
        await session.sandbox.run(["bash"], stdin=reply.message.content.encode(), seconds=30)
        return hs_jax.Status.COMPLETED


async def exact_answer(
    task: hs_jax.Task, sandbox: hs_jax.Sandbox, transcript: Sequence[hs_jax.Message]
) -> hs_jax.Grade:
    """A grader. It runs on the host, so it reads the workspace through the sandbox and never runs what it reads."""
    result = await sandbox.run(["cat", "answer.txt"], seconds=10)
    return hs_jax.Grade(float(result.stdout.strip() == task.metadata["answer"].encode()))


class Counting:
    """A suite. What follows its name in the spec is its argument."""

    name = "counting"

    def __init__(self, argument: str) -> None:
        self.size = int(argument or 10)

    def ids(self) -> list[str]:
        return [str(number) for number in range(1, self.size + 1)]

    def load(self, task_id: str) -> hs_jax.Task:
        text = hs_jax.File("text.txt", b"word " * int(task_id))
        prompt = "Write the number of words in text.txt to answer.txt."
        return hs_jax.Task(task_id, prompt, exact_answer, files=(text,), metadata={"answer": task_id})


@dataclasses.dataclass
class WorstFirst:
    """A scheduler: each step goes to the harness with the lowest latest reward."""

    batches: Sequence[list[str]]
    harnesses: Sequence[str]
    seed: int

    def initial_state(self) -> dict[str, float]:
        return dict.fromkeys(self.harnesses, -1.0)

    def assign(self, step: int, state: dict[str, float]) -> list[hs_jax.Assignment]:
        worst = min(self.harnesses, key=state.__getitem__)
        return [hs_jax.Assignment(task, worst) for task in self.batches[step - 1]]

    def observe(self, state: dict[str, float], feedback: hs_jax.Feedback) -> dict[str, float]:
        return state | {feedback.assignments[0].harness: feedback.metrics["reward_mean"] or 0.0}
