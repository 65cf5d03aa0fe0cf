"""A plain function as a task's grader. It names what it needs, and returns a number or a dict of them."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hs_jax.acting.chat.openai_format import message_to_wire
from hs_jax.acting.plain.calling import MISREADINGS, Function, arguments_for, call, name_of, parameters_of
from hs_jax.core.plugins import describe_failure
from hs_jax.core.protocols import Sandbox, Task
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message

# No function that was written for `Grader` has one of these in place of its task, its sandbox and its transcript.
_OURS = {"completion", "completions", "solution_str", "prompt", "prompts", "state", "environments"}
_OF_A_GRADER = ({"task"}, {"sandbox"}, {"transcript", "messages"})
_BATCHED = {"completions", "prompts", "environments"}
_TOTALS = ("reward", "score")  # The second is verl's.


def is_plain(function: Function, columns: Collection[str] = ()) -> bool:
    """Otherwise it is a `Grader`, which is given the task, the sandbox and the transcript in that order."""
    try:
        names = list(inspect.signature(function).bind(None, None, None).arguments)
    except (TypeError, ValueError):
        return True
    known = {*_OURS, *columns, "answer", "ground_truth"}.union(*_OF_A_GRADER)
    return any(name in known - usual for name, usual in zip(names, _OF_A_GRADER, strict=False))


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
        return _as_grade(value)


def arguments_in_episode(
    function: Function, task: Task, transcript: Sequence[Message], state: Any, **more: Any
) -> dict[str, Any]:
    """For a reward or a user. Our names go before columns, but for `prompt`, `task` and `seed`, which data sets use."""
    wanted = parameters_of(function)
    last = next((message for message in reversed(transcript) if message.role == "assistant"), Message("assistant", ""))
    ours = {"prompt": task.prompt, "messages": list(map(_as_dict, transcript)), "transcript": transcript, "task": task}
    ours |= {"completion": last.content, "solution_str": _as_written(last), **more}
    ours |= {} if state is None else {"state": state}
    for name in ("prompt", "task", "seed"):
        if name in task.metadata:
            ours.pop(name, None)
    for name in {"task", "sandbox"} - wanted.keys():  # So that `**columns` holds nothing but data.
        ours.pop(name, None)
    if not _is_batched(function):
        return arguments_for(function, task.metadata, ours)
    # TRL's form: lists, here of one, whose items are chats if the prompt was one.
    prompt = task.metadata.get("prompt", task.prompt)
    completion = _as_written(last) if isinstance(prompt, str) else _own_turns(task, transcript, last)
    lists = {"prompts": [prompt], "completions": [completion]} | ({} if state is None else {"environments": [state]})
    columns = {name: [value] for name, value in task.metadata.items()}
    return arguments_for(function, columns, {name: ours[name] for name in ours if name in wanted} | lists)


def _is_batched(function: Function) -> bool:
    return not _BATCHED.isdisjoint(parameters_of(function))


def _as_written(reply: Message) -> str:
    """With its thought, on which verl's and TRL's rewards for the format depend."""
    return f"<think>\n{reply.reasoning}\n</think>\n{reply.content}" if reply.reasoning else reply.content


def _own_turns(task: Task, transcript: Sequence[Message], last: Message) -> list[dict[str, Any]]:
    """The calls, their results and the answer. A plan that only some harnesses ask for must not pass for the answer."""
    work = [m for m in transcript if (m.tool_calls or m.role == "tool") and m is not last and m not in task.history]
    return [_as_dict(message) | {"content": _as_written(message)} for message in (*work, last)]


def _as_dict(message: Message) -> dict[str, Any]:
    """In OpenAI's form, with each call under its plain names, whatever the harness made of them."""
    wire = message_to_wire(message)
    for written, made in zip(wire.get("tool_calls", ()), message.tool_calls, strict=True):
        written["function"] = {"name": made.canonical_name or "", "arguments": made.canonical_arguments or {}}
    return wire


def _as_grade(value: Any) -> Grade:
    """What is no score is found when the grade is stored."""
    if not isinstance(value, Mapping):
        return value if hasattr(value, "reward") else Grade(value)
    notes = {name: text for name, text in value.items() if isinstance(text, str)}  # Such as verl's `pred`.
    scores = {name: score for name, score in value.items() if score is not None and name not in notes}
    output = "\n".join(f"{name}: {text}" for name, text in notes.items())
    if total := next((name for name in _TOTALS if name in scores), None):
        return Grade(scores.pop(total), scores, output)
    try:
        return Grade(sum(map(float, scores.values())) / len(scores), scores, output)
    except (TypeError, ValueError, ArithmeticError):
        advice = "Without an entry named reward, their mean is the reward, so all must be numbers."
        return Grade(0.0, output=f"The scores are {value!r:.200}. {advice}", crashed=True)
