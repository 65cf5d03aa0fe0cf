"""`hs-jax design`: a given or a generated set of harnesses, with its balance and each harness's exposure."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.random import RandomState

from hs_jax.acting.harness.space import load_space
from hs_jax.core.design.generate import MOST_HARNESSES, generate, smallest_array
from hs_jax.core.design.neighbours import distances_of, exposure, nearest
from hs_jax.core.design.sets import parse_set
from hs_jax.core.design.space import BROWSER, Space, balance_of, check_codes, is_for_browsers
from hs_jax.core.errors import UserError
from hs_jax.core.settings import ScheduleSettings, Settings
from hs_jax.core.terminal import printable
from hs_jax.learning.schedule.assignment import repeats_of

_VERDICTS = ("not balanced", "balanced in levels, not in pairs", "a strength-2 orthogonal array")


def describe_design(settings: Settings, harnesses: str | None, budget: int | None, as_json: bool) -> str:
    """With a budget it generates both sets. Otherwise it examines `harnesses`, or else the config's training set."""
    space, added = load_space(settings.harnesses.space)
    train, heldout = list(parse_set(settings.harnesses.train if harnesses is None else harnesses)), list[str]()
    if all(map(is_for_browsers, train)):
        is_text = budget is None and all(name.startswith("v1") for name in train)  # Then the view is no choice.
        space, added = {letter: size for letter, size in BROWSER.items() if not (is_text and letter == "v")}, {}
    elif any(map(is_for_browsers, train)):
        raise UserError("A browser's harnesses have other components than the rest. Give each kind on its own.")
    if budget is None:
        check_codes(train, space)
    else:
        train, heldout = generate(space, budget, settings.seed)
    shares = _exposure(train, settings.schedule)
    if as_json:
        more = {"heldout": _figures(heldout, space)} if heldout else {}
        return json.dumps(_figures(train, space) | {"exposure": shares} | more)
    lines = [*_training_lines(train, shares, settings.schedule), "", *_balance_lines(train, space, "harnesses")]
    if heldout:
        lines += [*_advice(train, space), "", *_balance_lines(heldout, space, "held-out harnesses, none of them above")]
        lines += ["", f'config.harnesses.train = "{",".join(train)}"']
        lines += [f'config.harnesses.heldout = "{",".join(heldout)}"']
    legend = [f"{code}: {level.name}" for code, level in added.items()]
    return printable("\n".join([*legend, "", *lines] if legend else lines))


def _exposure(names: Sequence[str], schedule: ScheduleSettings) -> dict[str, float] | None:
    """None where it depends on how training goes. No schedule but `nearest` prefers one harness to another."""
    if schedule.plugin or schedule.kind == "bandit":
        return None
    count = repeats_of(schedule, len(names)) if schedule.kind == "nearest" else 1
    shares = exposure(distances_of(names), count, schedule.ties == "random")
    return dict(zip(names, shares.round(12).tolist(), strict=True))


def _figures(names: Sequence[str], space: Space) -> dict[str, Any]:
    balance = balance_of(names, space)
    return {"harnesses": names, "strength": balance.strength, **dataclasses.asdict(balance)}


def _training_lines(names: Sequence[str], shares: dict[str, float] | None, schedule: ScheduleSettings) -> Iterator[str]:
    if shares is None:
        yield from (*names, "", f"Exposure under {schedule.plugin or schedule.kind} is known only after training.")
        return
    width, least, most = max(map(len, names)), min(shares.values()), max(shares.values())
    yield from (f"{name:{width}}  {share:7.2%}" for name, share in shares.items())
    spread = (
        "uniform" if math.isclose(least, most) else f"{least * len(names):.2f} to {most * len(names):.2f} times even"
    )
    under = f"{schedule.kind}, K = {repeats_of(schedule, len(names))}"
    yield f"\nExposure, the expected share of episodes, is {spread} under {under}."
    if schedule.kind == "nearest" and len(names) > 1:
        distance, ties = nearest(distances_of(names))
        yield f"On average a harness has {ties:.1f} nearest neighbours, at distance {distance:.1f}."


def _balance_lines(names: Sequence[str], space: Space, title: str) -> Iterator[str]:
    balance = balance_of(names, space)
    yield f"{len(names)} {title}. Times that each level occurs, from level 0 on:"
    for letter, counts in balance.level_counts.items():
        yield f"  {letter} " + " ".join(f"{count:3d}" for count in counts)
    pairs = " to ".join(map(str, sorted({balance.min_pair_count, balance.max_pair_count})))
    yield f"Each pair of levels occurs {pairs} times: {_VERDICTS[balance.strength]}."
    if balance.imbalance:
        missing = f", and {balance.missing_pairs} pairs never occur" if balance.missing_pairs else ""
        yield f"Imbalance: a pair's count is up to {balance.imbalance:.2f} from even{missing}."


def _advice(train: Sequence[str], space: Space) -> Iterator[str]:
    strength = balance_of(train, space).strength
    if strength < 1:
        yield f"Levels are balanced when the budget is a multiple of {math.lcm(*space.values())}."
    if strength < 2:
        array = smallest_array(list(space.values()), MOST_HARNESSES, RandomState(0))
        size = f"more than {MOST_HARNESSES}" if array is None else len(array)
        yield f"The smallest known strength-2 array has {size} harnesses."
