"""Episodes on a table of tasks and a file of plain functions, with a script for the model."""

import json
import textwrap

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall
from hs_jax.jobs.setup.inputs import forget_inputs
from tests.support.scripted import settings_with

ROW = {"question": "What is 2+3?", "answer": "5"}
REWARD = "def reward(completion, answer):\n    return float(answer in completion)\n"
NO_SANDBOX = {"sandbox.plugin": "tests.support.own_code:no_sandbox"}


def no_sandbox(settings, workspace):
    raise AssertionError("A sandbox was started.")


class Script:
    """A reply is text, or a tool's name with its arguments. The last one is repeated."""

    def __init__(self, *replies):
        self.replies, self.requests = replies, []

    async def reply(self, request):
        self.requests.append(request)
        reply = self.replies[min(len(self.requests), len(self.replies)) - 1]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, str):
            return Reply(Message("assistant", reply))
        return Reply(Message("assistant", "", tool_calls=(ToolCall("", *reply),)))


def problem(folder, code="", rows=(ROW,), **overrides):
    """`mine` in a value stands for the file of `code`, which has a `reward` unless it defines its own."""
    (mine := folder / "mine.py").write_text(textwrap.dedent(code) + REWARD * ("def reward" not in code))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    forget_inputs()
    given = {key.replace("__", "."): value for key, value in overrides.items()}
    values = NO_SANDBOX | {"tasks.train": str(folder / "rows.jsonl"), "tasks.grader": "mine:reward"} | given
    return {key: v.replace("mine:", f"{mine}:") if isinstance(v, str) else v for key, v in values.items()}


async def play(overrides, script, harness="S0T0O0C0W0", index=0, judge=None, model=None):
    s = settings_with(overrides)
    environment = Environment(s.tasks.train, model, True, s.tasks, s.harnesses, s.tools, s.rollout, s.sandbox)
    key = list(open_catalog(s.tasks.train, s.tasks).entries)[index]
    return await run_episode(EpisodeSpec(key, harness, 1, 0, 0, environment), script, judge)
