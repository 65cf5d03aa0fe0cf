"""Random episodes, and trajectories and trials in the shapes that Harbor 0.25 writes."""

import json
import random

from hs_jax.core.trajectory.episode import Episode, Grade, Status
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
from hs_jax.core.trajectory.tree import Call, Tokens

TEXTS = ["", "Go on.", "ls -l\n", " é 語 ", '"schema_version": "x"', "</script><b>", "a\0b"]
TOOLS = [ToolSpec(name, "Does it.", {"type": "object", "properties": {"x": {}}}) for name in ("bash", "edit")]


def random_episode(seed):
    """Any tree at all, with calls in every role, broken arguments, and results that answer no call."""
    draw = random.Random(seed)

    def reply():
        arguments = [{}, {"x": [1, None]}, {"x": "y"}, "{broken", None, [1]]
        resolved = [(), ("execute_bash", {"command": "ls"})]
        uses = (
            ToolCall(f"c{at}", draw.choice(TOOLS).name, draw.choice(arguments), *draw.choice(resolved))
            for at in range(draw.randrange(3))
        )
        return Message("assistant", draw.choice(TEXTS), draw.choice(TEXTS), tuple(uses))

    def message():
        role = draw.choice(["system", "user", "user", "tool", "tool", "assistant"])
        answered = draw.choice(["c0", "c1", "lost", ""]) if role == "tool" else ""
        return reply() if role == "assistant" else Message(role, draw.choice(TEXTS), tool_call_id=answered)

    def call(index):
        parent, follows = (draw.choice([None, *range(index), *[index - 1] * 2 * index]) for _ in range(2))
        messages = [Message("user", "Do it.")] * (parent is None) + [message() for _ in range(draw.randrange(4))]
        tools = draw.sample(TOOLS, draw.randrange(3)) if parent is None else ()
        tokens = Tokens((index, 7), (8, 9 + index), (-0.5, -1.0), 3) if seed % 2 else None
        said = Reply(reply(), draw.random() < 0.2, draw.randrange(2), index, 2, in_thought=draw.random() < 0.1)
        role = draw.choice(["main", "main", "main", "summary", "subagent"])
        return Call(parent, role, tuple(messages), said, tuple(tools), tokens, follows, draw.random() < 0.2)

    calls = tuple(map(call, range(draw.randrange(8))))
    return Episode(
        task=draw.choice(["set/a", "../../up", "/", "語" * 300, "a\0\n:*"]),
        harness=draw.choice(["S0T0O0C0W0", "codex"]),
        step=1,
        rollout=seed,
        seed=seed,
        status=draw.choice(list(Status)),
        grade=draw.choice([None, Grade(0.0), Grade(1.0), Grade(1.0, {"a": 0.5}, "Good.", formula="mean")]),
        messages=(*(one for call in calls for one in (*call.messages, call.reply.message)), message()),
        calls=calls,
        dropped=draw.random() < 0.1,
    )


def step(source, message, *results, calls=(), **more):
    uses = [{"tool_call_id": name, "function_name": "Bash", "arguments": {"command": name}} for name in calls]
    observation = {"results": list(results)} if results else None
    return {"source": source, "message": message, "tool_calls": uses or None, "observation": observation, **more}


def trajectory(*steps, version=8, **more):
    steps = steps or (step("user", "Do it."), step("agent", "Done."))
    return {
        "schema_version": f"ATIF-v1.{version}",
        "session_id": "s",
        "agent": {"name": "their-agent", "version": "1"},
        "steps": [{"step_id": number, **one} for number, one in enumerate(steps, start=1)],
        **more,
    }


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def trial(folder, rewards=None, exception=None, document=None, model="m", **more):
    """Its task is its folder's name, up to the two underscores."""
    result = {
        "task_name": folder.name.partition("__")[0],
        "trial_name": folder.name,
        "agent_info": {"name": "their-agent", "version": "1", "model_info": {"name": model}},
        "verifier_result": rewards and {"rewards": rewards},
        "exception_info": exception and {"exception_type": exception, "exception_message": "It failed."},
    }
    save(folder / "result.json", result | more)
    if document is not False:
        save(folder / "agent/trajectory.json", document or trajectory())
    return folder
