"""A configuration is one level for each component, written like `S0T1O2C0W1`.

A user's components follow the paper's five, as in `S0T1O3C0W1M1`. At level 0 they change nothing and are not written,
so a harness has one name in every space, and a name can be read without its space.

The harnesses of a browser are a space of their own, in small letters, as in `v2n1a0k1`.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hs_jax.core.design.perturbations import split_name
from hs_jax.core.errors import UserError

Levels = Mapping[str, int]  # The level of each component, by its letter.
Space = Mapping[str, int]  # How many levels each component has.
PAPER: Space = dict.fromkeys("STOCW", 3)
BROWSER: Space = dict.fromkeys("vnak", 3)  # The view, the naming of targets, the style of actions, the views kept.
MOST_LEVELS = 10  # A level is one digit.
PROGRESS_CHECK_EVERY = 3  # Turns, at level W2.

_CODE = re.compile("".join(f"{letter}[0-9]" for letter in PAPER) + "(?:[A-Z][0-9])*")
_BROWSER_CODE = re.compile("".join(f"{letter}[0-9]" for letter in BROWSER))


def in_order(letters: Iterable[str]) -> list[str]:
    """The paper's five, then the others by the alphabet. Or else a browser's."""
    given = set(letters)
    return list(BROWSER) if given == set(BROWSER) else [*PAPER, *sorted(given.difference(PAPER))]


def is_for_browsers(code: str) -> bool:
    return bool(_BROWSER_CODE.fullmatch(code))


def code_of(levels: Levels) -> str:
    written = (letter for letter in in_order(levels) if letter in PAPER or letter in BROWSER or levels[letter])
    return "".join(f"{letter}{levels[letter]}" for letter in written)


def levels_of(name: str) -> Levels | None:
    """None for a name that is no code, and for a perturbed one."""
    if not (_CODE.fullmatch(name) or is_for_browsers(name)):
        return None
    levels = dict(zip(name[::2], map(int, name[1::2]), strict=True))
    return levels if 2 * len(levels) == len(name) else None


def check_codes(names: Iterable[str], space: Space) -> None:
    space = {**space, **BROWSER}
    for name in names:
        for letter, level in (levels_of(split_name(name)[0]) or {}).items():
            if level >= space.get(letter, 1):
                has = f"{letter} has levels 0 to {space[letter] - 1}" if letter in space else f"there is no {letter}"
                advice = " harnesses.space adds components and levels." * (letter not in BROWSER)
                raise UserError(f"Unknown harness {name}: {has}.{advice}")


def hamming(a: str, b: str) -> int:
    """How many components and perturbations differ. A harness without a code differs in the paper's five."""
    (code_a, extras_a), (code_b, extras_b) = split_name(a), split_name(b)
    first, second = levels_of(code_a), levels_of(code_b)
    if first is None or second is None:
        return 0 if a == b else len(PAPER)
    differing = sum(first.get(letter, 0) != second.get(letter, 0) for letter in {*first, *second})
    return differing + len(set(extras_a) ^ set(extras_b))


@dataclass(frozen=True)
class Balance:
    """How often each level occurs, and how evenly the pairs of levels do."""

    level_counts: dict[str, list[int]]
    min_pair_count: int
    max_pair_count: int
    missing_pairs: int
    imbalance: float  # The most by which a pair's count differs from the mean count for its two components.

    @property
    def strength(self) -> int:
        """2 if the pairs of any two components occur equally often, 1 if only all single levels do, else 0."""
        if not all(min(counts) == max(counts) > 0 for counts in self.level_counts.values()):
            return 0
        return 1 if self.imbalance else 2


def balance_of(names: Sequence[str], space: Space = PAPER) -> Balance:
    codes = filter(None, (levels_of(split_name(name)[0]) for name in names))
    rows = [[(letter, levels.get(letter, 0)) for letter in space] for levels in codes]
    singles = Counter(cell for row in rows for cell in row)
    pairs = Counter(pair for row in rows for pair in itertools.combinations(row, 2))
    counts, gaps = [], []
    for i, j in itertools.combinations(space, 2):
        for a, b in itertools.product(range(space[i]), range(space[j])):
            counts.append(pairs[(i, a), (j, b)])
            gaps.append(abs(counts[-1] - len(rows) / (space[i] * space[j])))
    level_counts = {letter: [singles[letter, level] for level in range(size)] for letter, size in space.items()}
    return Balance(level_counts, min(counts), max(counts), counts.count(0), max(gaps))
