"""The K harnesses that a task meets in K successive steps."""

from collections.abc import Sequence
from random import Random

from hs_jax.core.design.space import hamming
from hs_jax.core.settings import ScheduleSettings


def repeats_of(settings: ScheduleSettings, harnesses: int) -> int:
    """K. Only `repeat` gives a task the same harness twice."""
    if settings.kind in ("uniform", "bandit"):
        return 1
    return settings.repeats if settings.kind == "repeat" else min(settings.repeats, harnesses)


def nearest_harnesses(harnesses: Sequence[str], count: int, random: Random, random_ties: bool) -> list[str]:
    """A uniformly drawn anchor, followed by the `count - 1` others closest to it by Hamming distance."""
    anchor = random.choice(harnesses)
    others = [name for name in harnesses if name != anchor]
    if random_ties:  # Taking the first match instead leaves two of `train18` never second.
        random.shuffle(others)
    return [anchor, *sorted(others, key=lambda name: hamming(anchor, name))[: count - 1]]


def harnesses_in_turn(harnesses: Sequence[str], count: int, slot: int) -> list[str]:
    """Dealt like cards, so that every step holds all harnesses as evenly as its size allows."""
    return [harnesses[(slot + repeat) % len(harnesses)] for repeat in range(count)]
