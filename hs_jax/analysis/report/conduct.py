"""How a model behaved, as counts read off its transcripts."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator
from referencing import Registry

from hs_jax.analysis.report.harnesses import level_names, parts_of
from hs_jax.core.design.space import PROGRESS_CHECK_EVERY
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.messages import ToolCall, ToolSpec

Counts = Mapping[str, float]


class Rate(NamedTuple):
    title: str
    part: str
    among: str
    meaning: str


RATES = (
    Rate("Invalid calls", "invalid", "attempts", "calls were unreadable, named no tool or broke its schema"),
    Rate("Distractor calls", "distractor", "calls_among_distractors", "calls went to a tool that does nothing"),
    Rate("Repeated errors", "repeated", "errors", "failed calls had failed before, word for word"),
    Rate("Recovery", "recovered", "errors", "failed calls were followed at once by one that worked"),
    Rate("Workflow compliance", "complied", "asked", "replies that owed a plan or a check had text"),
    Rate("Shell use", "shell", "real_calls", "valid calls went to the shell, not to a dedicated tool"),
)
STYLES = ("shell only", "shell and tools", "dedicated tools only")
MARKS = {  # For finding episodes.
    "invalid": "an invalid call",
    "distractor": "a distractor call",
    "errors": "a failed call",
    "repeated": "a repeated error",
    "recovered": "a recovery",
    "ignored": "a skipped plan or check",
    "shell": "a shell call",
}

# Results are stored as the model saw them. An error opens the text, after any wrapper, or is an exit code's line.
_ERROR = re.compile(
    r"\A(?:(?:[\[<]|---).*\n){0,4}(?:error[: ]|<tool_use_error>)"
    r"|^[\[(]?(?:(?:process |command )?exit(?:ed with)? code:? -?[1-9]|stopped after \d)",
    re.IGNORECASE | re.MULTILINE,
)


def count_conduct(episode: Episode, may_omit_tools: bool = False) -> Counts:
    """With `may_omit_tools`, as in ATIF, a record that defines no tool does not make every call invalid."""
    levels = level_names(episode.harness)
    counts = _count_calls(episode, may_omit_tools)
    if {"T1", "T2"}.intersection(levels):
        counts["calls_among_distractors"] = counts["attempts"]
    for complied in _workflow_duties(episode, plans="W1" in levels or "W2" in levels, checks="W2" in levels):
        counts.update(["asked", "complied" if complied else "ignored"])
    if episode.reward is None or not counts["real_calls"]:
        return counts
    style = STYLES[(counts["shell"] < counts["real_calls"]) + (counts["shell"] == 0)]
    return {**counts, style: 1, f"reward with {style}": episode.reward}


def total(counts: Iterable[Counts]) -> Counts:
    sums = defaultdict[str, float](float)
    for part in counts:
        for key, count in part.items():
            sums[key] += count
    return sums


def ratio(counts: Counts, part: str, among: str) -> float | None:
    return counts.get(part, 0) / counts[among] if counts.get(among) else None


def _count_calls(episode: Episode, may_omit_tools: bool) -> Counter[str]:
    _, levels, perturbations = parts_of(episode.harness)
    tools = {tool.name: tool for call in episode.calls for tool in call.tools}
    unparsed = sum(call.reply.unparsed_calls for call in episode.calls if call.role == "main" and not call.dead)
    counts = Counter(attempts=unparsed, invalid=unparsed)
    failed, unanswered = set[str](), 0  # Errors since the last call, which only a later turn can respond to.
    for turn in _turns(episode):
        new_errors = 0
        for call, result in turn:
            valid = _is_valid(call, tools.get(call.name), is_enclosed="schemas" in perturbations)
            valid |= may_omit_tools and not tools
            distractor = bool(levels) and call.name in tools and call.canonical_name is None
            real, error = valid and not distractor, not valid or bool(_ERROR.search(result or ""))
            counts.update(attempts=1, invalid=not valid, distractor=distractor, real_calls=real, errors=error)
            counts["shell"] += real and (call.canonical_name or call.name) == "execute_bash"
            counts["recovered"] += unanswered * (real and not error and result is not None)
            unanswered = 0
            if error:
                words = json.dumps([call.name, call.arguments], sort_keys=True)
                counts["repeated"] += words in failed
                failed.add(words)
                new_errors += 1
        unanswered += new_errors
    return counts


def _turns(episode: Episode) -> list[list[tuple[ToolCall, str | None]]]:
    """Each reply's calls with their results. Ids may repeat from one reply to the next."""
    turns: list[tuple[tuple[ToolCall, ...], dict[str, str]]] = []
    for message in episode.messages:
        if message.tool_calls:
            turns.append((message.tool_calls, {}))
        elif message.role == "tool" and turns:
            turns[-1][1][message.tool_call_id] = message.content
    return [[(call, results.get(call.id)) for call in calls] for calls, results in turns]


def _is_valid(call: ToolCall, tool: ToolSpec | None, is_enclosed: bool) -> bool:
    if tool is None or not isinstance(call.arguments, dict):
        return False
    given, schema = _without_nulls(call.arguments), _closed(tool.parameters)
    if is_enclosed:
        schema["properties"] = {name: _closed(inner) for name, inner in schema.get("properties", {}).items()}
    with contextlib.suppress(Exception):  # An agent's broken schema is not the model's fault.
        return Draft202012Validator(schema, registry=Registry()).is_valid(given)  # With a registry it fetches nothing.
    return True


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """The harnesses refuse a parameter that they do not know."""
    return {"additionalProperties": "properties" not in schema} | schema


def _without_nulls(value: Any) -> Any:
    """The harnesses take a null for a parameter that was left out."""
    return {k: _without_nulls(v) for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def _workflow_duties(episode: Episode, plans: bool, checks: bool) -> Iterator[bool]:
    """For each reply that owed a plan or a progress check, whether it had any text."""
    turn = 0
    for message in episode.messages:
        if message.role == "system":  # A new conversation.
            turn = 0
        elif message.role == "assistant":
            if (checks and turn % PROGRESS_CHECK_EVERY == 0) or (plans and turn == 0):
                yield bool(message.content.strip())
            turn += 1
