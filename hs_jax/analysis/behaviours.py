"""The means of the marks that a judge gave to behaviours."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import NamedTuple

from hs_jax.workdir.layout import Labels


class Behaviours(NamedTuple):
    judges: list[str]
    episodes: int
    overall: Mapping[str, float]
    harnesses: Mapping[str, Mapping[str, float]]


def average(labelled: Collection[Labels]) -> Behaviours:
    """As in the Harness Scaling paper: within a harness, then across harnesses, as a share of 5."""
    marks: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for labels in labelled:
        for name, mark in labels.scores.items():
            marks[labels.harness][name].append(mark)
    means = {harness: {name: fmean(values) / 5 for name, values in own.items()} for harness, own in marks.items()}
    names = dict.fromkeys(name for own in means.values() for name in own)
    overall = {name: fmean(own[name] for own in means.values() if name in own) for name in names}
    return Behaviours(sorted({labels.judge for labels in labelled}), len(labelled), overall, means)
