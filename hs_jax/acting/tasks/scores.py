"""ClawGym's rules for making one score of a checker's output. Each returns None where it finds no score."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hs_jax.core.trajectory.episode import MAX_SCORE, is_score

Scored = tuple[float, dict[str, float]]  # The score and its named parts.
SCORE_RULE = f"A score is a number from -{MAX_SCORE:g} to {MAX_SCORE:g}."

_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_MAX_SEARCHED_CHARS = 100_000


def wrapper_score(stdout: str) -> Scored | None:
    """The RL wrapper: all of stdout is one JSON value, and an object scores its mean, booleans included."""
    try:
        value = json.loads(stdout)
        if isinstance(value, dict):
            return _mean({name: float(part) for name, part in value.items()})
        return _alone(float(value)) if isinstance(value, int | float) else None
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None


def bench_score(stdout: str, stderr: str) -> Scored | None:
    """ClawGym-Bench: the mean of the first JSON object with numbers, without booleans; else the last number."""
    try:
        for found in (*_objects_in(stdout), *_objects_in(stderr)):
            if parts := {name: float(part) for name, part in found.items() if type(part) in (int, float)}:
                return _mean(parts)
    except OverflowError:
        return None
    # Only a line that is a number counts: a traceback has line numbers in it.
    numbers = [line for line in map(str.strip, stdout.splitlines()) if _NUMBER.fullmatch(line)]
    return _alone(float(numbers[-1])) if numbers else None


def last_line_score(stdout: str) -> Scored | None:
    """A task's own `reward.sh`: the last line that is not blank."""
    try:
        return _alone(float(stdout.strip().splitlines()[-1]))
    except (ValueError, IndexError):
        return None


def _objects_in(text: str) -> Iterator[dict[str, Any]]:
    text, position, decoder = text[:_MAX_SEARCHED_CHARS], 0, json.JSONDecoder()
    while (start := text.find("{", position)) >= 0:
        try:
            found, position = decoder.raw_decode(text, start)
            yield found
        except (ValueError, RecursionError):
            position = start + 1


def _mean(parts: dict[str, float]) -> Scored | None:
    return (sum(parts.values()) / len(parts), parts) if parts and all(map(is_score, parts.values())) else None


def _alone(score: float) -> Scored | None:
    return (score, {}) if is_score(score) else None
