"""What a harness's name says: its levels, its perturbations, and the setting that it counts towards."""

import functools
from collections.abc import Collection

from hs_jax.design.space import COMPONENTS, Levels, levels_of

FAMILIAR, HELD_OUT, WHITE_BOX = "familiar", "held-out", "white-box"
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
}


@functools.lru_cache(maxsize=4096)
def split_name(harness: str) -> tuple[str, Levels | None, str]:
    """`CODE+a+b` gives the code, its levels and `+a+b`. Any other name may hold a plus sign of its own."""
    code, plus, perturbations = harness.partition("+")
    levels = levels_of(code)
    return (code, levels, plus + perturbations) if levels else (harness, None, "")


def level_names(harness: str) -> list[str]:
    return [f"{component}{level}" for component, level in zip(COMPONENTS, split_name(harness)[1] or (), strict=False)]


def setting_of(harness: str, trained_under: Collection[str]) -> str:
    """A column of the table of scores. Each agent and each perturbation has its own."""
    _, levels, perturbations = split_name(harness)
    if levels is None or perturbations:
        return perturbations or harness
    if not trained_under:
        return WHITE_BOX
    return FAMILIAR if harness in trained_under else HELD_OUT
