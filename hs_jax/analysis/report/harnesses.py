"""What a harness's name says: its levels, its perturbations, and the setting that it counts towards."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hs_jax.core.design.perturbations import split_name
from hs_jax.core.design.space import Levels, levels_of

FAMILIAR, HELD_OUT, WHITE_BOX, UNPERTURBED = "familiar", "held-out", "white-box", "unperturbed"
LEVEL_NAMES = {
    "S0": "plain system prompt",
    "S1": "product-style system prompt",
    "S2": "system prompt as a story",
    "T0": "plain tool names",
    "T1": "aliased tools, with distractors",
    "T2": "opaque tool names, with distractors",
    "O0": "raw output",
    "O1": "output in cluster metadata",
    "O2": "output in XML",
    "C0": "whole history",
    "C1": "summary and the last 5 turns",
    "C2": "summary file and the last 3 turns",
    "W0": "free workflow",
    "W1": "plan first",
    "W2": "plan and progress checks",
    "v0": "screenshots",
    "v1": "accessibility trees",
    "v2": "screenshots and trees",
    "n0": "targets in pixels",
    "n1": "targets in thousandths",
    "n2": "targets by number",
    "a0": "a tool for each action",
    "a1": "one computer tool",
    "a2": "commands in text",
    "k0": "all past views",
    "k1": "two past views",
    "k2": "no past view",
}


class NameParts(NamedTuple):
    code: str
    levels: Levels | None
    perturbations: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def parts_of(harness: str) -> NameParts:
    """A name that is no code stays whole, as a served one may hold a plus sign."""
    code, perturbations = split_name(harness)
    levels = levels_of(code)
    return NameParts(code, levels, perturbations) if levels else NameParts(harness, None, ())


def suffix(perturbations: Sequence[str]) -> str:
    return "".join(f"+{name}" for name in perturbations)


def level_names(harness: str) -> list[str]:
    return [f"{letter}{level}" for letter, level in (parts_of(harness).levels or {}).items()]


def added_levels(fingerprints: Mapping[str, str]) -> dict[str, str]:
    """What the user called each level of theirs."""
    return {key[-2:]: name for key, name in fingerprints.items() if key[:-2] == "the level "}


def setting_of(harness: str, trained_under: Collection[str]) -> str:
    """A column of the table of scores. Each agent and each perturbation has its own."""
    _, levels, perturbations = parts_of(harness)
    if levels is None or perturbations:
        return suffix(perturbations) or harness
    if not trained_under:
        return WHITE_BOX
    return FAMILIAR if any(parts_of(name).code == harness for name in trained_under) else HELD_OUT
