"""A scripted model that solves four families of built-in tasks, from nothing but what its prompt shows.

If `flawed`, it errs on purpose, so that a model which imitates it is able but unreliable. docs/quickstart.md lists
every flaw.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from hs_jax.acting.harness.naming import show_tools
from hs_jax.acting.harness.tools.catalog import make_tools
from hs_jax.acting.harness.wording import load_wording
from hs_jax.acting.tasks.builtin.words import WORDS
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import ReplyRequest
from hs_jax.core.settings import ToolSettings
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec

WORDING = "terse"
_PROMPTS = {
    "copy": r"Copy the word in (?P<source>\S+) to (?P<target>\S+)\.",
    "lookup": r"Write the value of (?P<key>\S+) in (?P<source>\S+) to (?P<target>\S+)\.",
    "edit": r"In (?P<source>\S+), replace (?P<old>\S+) with (?P<new>\S+)\.",
    "recover": r"Copy the word in (?P<source>\S+) to (?P<target>\S+)\. The file may have moved\.",
}
FAMILIES = tuple(_PROMPTS)
FLAWS = {  # The chance of each, wherever it is possible.
    "foreign_names": 0.2,
    "distractor": 0.2,
    "swapped_edit": 0.4,
    "giving_up": 0.5,
    "early_finish": 0.25,
    "wrong_target": 0.2,
}
_WORD = re.compile("|".join(WORDS))

Action = tuple[str, dict[str, Any]]  # A tool's plain name and arguments.


@dataclass(frozen=True)
class _Dice:
    random: Random
    flawed: bool

    def errs(self, flaw: str) -> bool:
        return self.flawed and self.random.random() < FLAWS[flaw]


class Teacher:
    def __init__(self, flawed: bool = False) -> None:
        self._flawed = flawed
        self._wording = load_wording(WORDING)
        self._levels = [show_tools(make_tools(ToolSettings()), level, self._wording.tools, True) for level in range(3)]

    async def reply(self, request: ReplyRequest) -> Reply:
        say, dice = self._wording.say, _Dice(Random(request.seed), self._flawed)
        system, task, *history = request.messages
        notice = history[-1].content if history and history[-1].role == "user" else ""
        if notice == say("summary_request"):
            return Reply(Message("assistant", "I have begun the task."))

        results = [message.content for message in history if message.role == "tool"]
        action = _next_action(task.content, results[-1] if results else None, dice)
        if action is None:
            return Reply(Message("assistant", "Done."))
        plans = not history and say("workflow", check_every=None) in system.content
        text = "Plan: use the tools, then finish." if plans else "On track." if notice else ""
        call = self._call(action, self._level_of(request.tools), not history, dice)
        return Reply(Message("assistant", text, tool_calls=(call,)))

    def _level_of(self, offered: Sequence[ToolSpec]) -> int:
        for level, tools in enumerate(self._levels):
            if any(tool.spec in offered for tool in tools):
                return level
        raise UserError(f"The scripted teacher needs the built-in tools, with harnesses.wording={WORDING}.")

    def _call(self, action: Action, level: int, first: bool, dice: _Dice) -> ToolCall:
        name, arguments = action
        if first and dice.errs("foreign_names"):
            level = dice.random.choice([other for other in range(3) if other != level])
        elif first and level and arguments.get("action") == "read" and dice.errs("distractor"):
            entry = self._wording.tools["distractors"]["warm_cache"]
            parameter = entry["parameters"]["path"]["names"][level - 1]
            return ToolCall("", entry["names"][level - 1], {parameter: arguments["path"]})
        shown = next(tool for tool in self._levels[level] if tool.tool and tool.tool.spec.name == name)
        aliases = {plain: alias for alias, plain in shown.canonical_parameters.items()}
        return ToolCall("", shown.spec.name, {aliases[key]: value for key, value in arguments.items()})


def _next_action(prompt: str, result: str | None, dice: _Dice) -> Action | None:
    """None ends the episode."""
    if not (known := [(name, match) for name, form in _PROMPTS.items() if (match := re.fullmatch(form, prompt))]):
        raise UserError(f"The scripted teacher solves only these built-in tasks: {', '.join(FAMILIES)}.")
    family, task = known[0]
    if result is not None:
        if re.search("Wrote|Edited", result):
            return None
        if word := _WORD.search(result):
            target = "answer.txt" if dice.errs("wrong_target") else task["target"]
            write = "file_editor", {"action": "write", "path": target, "content": word[0]}
            return None if dice.errs("early_finish") else write
        if dice.errs("giving_up"):
            return None
        if "no such file" in result:
            return "execute_bash", {"command": f"find . -name {task['source']} | xargs cat"}
    if family == "lookup":
        return "execute_bash", {"command": f"grep {task['key']} {task['source']}"}
    if family == "edit":
        old, new = (task["new"], task["old"]) if dice.errs("swapped_edit") else (task["old"], task["new"])
        return "file_editor", {"action": "edit", "path": task["source"], "old_text": old, "new_text": new}
    return "file_editor", {"action": "read", "path": task["source"]}
