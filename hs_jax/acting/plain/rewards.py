"""A plain function as a task's grader. It names what it needs, and returns a number or a dict of them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hs_jax.acting.chat.openai_format import message_to_wire
from hs_jax.acting.plain.calling import MISREADINGS, Function, arguments_for, call, name_of, parameters_of
from hs_jax.core.plugins import describe_failure
from hs_jax.core.protocols import Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message, final_reply

# No function that was written for `Grader` calls one of its three parameters so.
_TELLING_NAMES = {"completion", "completions", "solution_str", "state", "environments", "answer", "ground_truth"}
_TOTALS = ("reward", "score")  # The second is verl's.


def is_plain(function: Function) -> bool:
    """Otherwise it is a `Grader`, which is given the task, the sandbox and the transcript in that order."""
    try:
        names = list(inspect.signature(function).bind(None, None, None).arguments)
    except (TypeError, ValueError):
        return True
    return not _TELLING_NAMES.isdisjoint(names) or names[0] in ("prompt", "messages", "transcript", "sandbox")


@dataclass(frozen=True)
class PlainReward:
    function: Function
    state: Any = None

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        arguments = arguments_in_episode(self.function, task, transcript, self.state, sandbox=sandbox)
        try:
            value = await call(self.function, arguments)
        except MISREADINGS as error:
            return Grade(0.0, output=f"{self.__name__} raised {describe_failure(error)}", crashed=True)
        if _is_batched(self.function) and hasattr(value, "__len__") and len(value) == 1:
            [value] = value
        return as_grade(value)


def arguments_in_episode(
    function: Function, task: Task, transcript: Sequence[Message], state: Any, **more: Any
) -> dict[str, Any]:
    """For a reward or a user. A column goes before our names, but for those of the reply and the state."""
    reply, wanted = final_reply(transcript), parameters_of(function)
    messages = [_as_dict(message) for message in transcript]
    ours = {"prompt": task.prompt, "messages": messages, "transcript": transcript, "task": task, **more}
    # The last two only by name, so that `**columns` holds nothing but data.
    ours = {name: value for name, value in ours.items() if name in wanted or name not in ("task", "sandbox")}
    ours = {name: value for name, value in ours.items() if name not in task.metadata}
    ours |= {"completion": reply, "solution_str": reply} | ({} if state is None else {"state": state})
    if not _is_batched(function):
        return arguments_for(function, task.metadata, ours)
    # TRL's form: lists, here of one, whose items are chats if the prompt was one.
    prompt = task.metadata.get("prompt", task.prompt)
    completion = reply if isinstance(prompt, str) else [{"role": "assistant", "content": reply}]
    lists = {"prompts": [prompt], "completions": [completion]} | ({} if state is None else {"environments": [state]})
    columns = {name: [value] for name, value in task.metadata.items()}
    return arguments_for(function, columns, {name: ours[name] for name in ours if name in wanted} | lists)


def _is_batched(function: Function) -> bool:
    return "completions" in parameters_of(function)


def _as_dict(message: Message) -> dict[str, Any]:
    """In OpenAI's form, with each call under its plain names, whatever the harness made of them."""
    wire = message_to_wire(message)
    for written, made in zip(wire.get("tool_calls", ()), message.tool_calls, strict=True):
        written["function"] = {"name": made.canonical_name or "", "arguments": made.canonical_arguments or {}}
    return wire


def as_grade(value: Any) -> Grade:
    """What is no score is found when the grade is stored."""
    if not isinstance(value, Mapping):
        return value if hasattr(value, "reward") else Grade(value)
    scores = {name: score for name, score in value.items() if score is not None}
    if total := next((name for name in _TOTALS if name in scores), None):
        return Grade(scores.pop(total), scores)
    try:
        return Grade(sum(map(float, scores.values())) / len(scores), scores)
    except (TypeError, ValueError, ArithmeticError):
        advice = "Without an entry named reward, their mean is the reward, so all must be numbers."
        return Grade(0.0, output=f"The scores are {value!r:.200}. {advice}", crashed=True)
