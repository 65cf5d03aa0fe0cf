"""The levels that a user adds to the space, in the mapping that `harnesses.space` names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

from hs_jax.core.design.space import MOST_LEVELS, PAPER, Space, in_order
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import describe_failure, load_plugin
from hs_jax.core.protocols import Blueprint, Component, ToolResult

_FORM = 'Write it like {"O": {"output as JSON": component}}; see docs/harnesses.md#your-own-space.'


@dataclass(frozen=True)
class AddedLevel:
    code: str  # Such as O3.
    name: str
    component: Component

    def __call__(self, blueprint: Blueprint) -> Blueprint:
        """It tries `observe` once, so that a mistake there is one error at the start and not one in every episode."""
        where = f"harnesses.space: {self.code} ({self.name})"
        try:
            made = self.component(blueprint)
            shown = made.observe("tool", ToolResult("text"), Random(0)) if isinstance(made, Blueprint) else None
        except Exception as error:
            raise UserError(f"{where} failed: {describe_failure(error)}") from error
        if not isinstance(shown, str) or isinstance(made.system, str):
            raise UserError(f"{where} must return a Blueprint, whose system is a tuple and whose observe returns text.")
        return made


def load_space(reference: str) -> tuple[Space, dict[str, AddedLevel]]:
    """The whole space, and its added levels by their codes. Level 0 of a new component changes nothing."""
    written = load_plugin(reference) if reference else {}
    if not isinstance(written, Mapping):
        raise UserError(f"harnesses.space: {reference} is no mapping. {_FORM}")
    sizes, added = dict(PAPER), {}
    for letter, levels in written.items():
        if not (isinstance(letter, str) and re.fullmatch("[A-Z]", letter)):
            raise UserError(f"harnesses.space: {letter!r} is not one capital letter from A to Z. {_FORM}")
        if not (isinstance(levels, Mapping) and levels and all(map(callable, levels.values()))):
            raise UserError(f"harnesses.space: {letter} must map one or more names to components. {_FORM}")
        first = PAPER.get(letter, 1)
        sizes[letter] = first + len(levels)
        if sizes[letter] > MOST_LEVELS:
            raise UserError(f"harnesses.space: {letter} would have {sizes[letter]} levels. The most is {MOST_LEVELS}.")
        for level, (name, component) in enumerate(levels.items(), first):
            added[f"{letter}{level}"] = AddedLevel(f"{letter}{level}", str(name), component)
    return {letter: sizes[letter] for letter in in_order(sizes)}, added
