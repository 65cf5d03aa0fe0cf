"""A configuration is one level for each of five components, written like `S0T1O2C0W1`."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hs_jax.design.perturbations import split_name

COMPONENTS = "STOCW"
LEVELS = 3
Levels = tuple[int, ...]

_CODE = re.compile("".join(f"{component}([0-{LEVELS - 1}])" for component in COMPONENTS))


def code_of(levels: Sequence[int]) -> str:
    return "".join(f"{component}{level}" for component, level in zip(COMPONENTS, levels, strict=True))


def levels_of(name: str) -> Levels | None:
    """None for a harness outside the space, and for a perturbed one."""
    match = _CODE.fullmatch(name)
    return tuple(map(int, match.groups())) if match else None


def hamming(a: str, b: str) -> int:
    """How many components and perturbations differ. A harness outside the space differs in all components."""
    (code_a, extras_a), (code_b, extras_b) = split_name(a), split_name(b)
    first, second = levels_of(code_a), levels_of(code_b)
    if first is None or second is None:
        return 0 if a == b else len(COMPONENTS)
    return sum(x != y for x, y in zip(first, second, strict=True)) + len(set(extras_a) ^ set(extras_b))


@dataclass(frozen=True)
class Balance:
    """How often each level occurs, and the least and most often that any pair of levels does."""

    level_counts: dict[str, list[int]]
    min_pair_count: int
    max_pair_count: int

    @property
    def strength(self) -> int:
        """2 if all pairs of levels occur equally often, 1 if only all single levels do, else 0."""
        if not all(min(counts) == max(counts) > 0 for counts in self.level_counts.values()):
            return 0
        return 2 if self.min_pair_count == self.max_pair_count else 1


def balance_of(names: Sequence[str]) -> Balance:
    rows = [levels for name in names if (levels := levels_of(split_name(name)[0]))]
    singles = Counter(cell for row in rows for cell in enumerate(row))
    pairs = Counter(pair for row in rows for pair in itertools.combinations(enumerate(row), 2))
    pair_counts = [
        pairs[(i, a), (j, b)]
        for i, j in itertools.combinations(range(len(COMPONENTS)), 2)
        for a, b in itertools.product(range(LEVELS), repeat=2)
    ]
    level_counts = {name: [singles[i, level] for level in range(LEVELS)] for i, name in enumerate(COMPONENTS)}
    return Balance(level_counts, min(pair_counts), max(pair_counts))
