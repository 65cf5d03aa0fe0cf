"""All that a report holds, before it becomes a page or a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hs_jax.analysis.behaviours import Behaviours, average
from hs_jax.analysis.breakdown import commonest
from hs_jax.analysis.report.analysis import Analysis, Comparison, analyse, compare
from hs_jax.analysis.report.conduct import Counts, total
from hs_jax.analysis.report.episodes import Episodes, read_evaluated, read_trained
from hs_jax.analysis.report.pairing import Pair, Unpaired, pairings
from hs_jax.analysis.report.runs import Run, read_runs
from hs_jax.analysis.report.sample import Sample
from hs_jax.workdir.layout import BEHAVIOURS, LABELS

MOST_EPISODES, MOST_BYTES = 2000, 8_000_000  # In one page.


class Examined(NamedTuple):
    analysis: Analysis
    episodes: Episodes
    behaviours: Behaviours | None

    @property
    def conduct(self) -> Counts:
        return total(self.episodes.conduct.values())


@dataclass(frozen=True)
class Findings:
    runs: Sequence[Run]
    examined: Sequence[Examined]
    comparisons: Sequence[Comparison]
    unpaired: Sequence[Unpaired]
    trained: Sequence[Episodes]

    @property
    def sub_scores(self) -> tuple[list[str], int]:
        """The names that most evaluated episodes have, and how many others there are."""
        return commonest(one.episodes.sub_scores[""].episodes for one in self.examined)

    @property
    def samples(self) -> list[Episodes]:
        return [part for part in (*(one.episodes for one in self.examined), *self.trained) if part.sample.offered]


def gather(locations: Sequence[str]) -> Findings:
    runs = read_runs(locations)
    analyses = [analyse(evaluation) for run in runs for evaluation in run.ends]
    sampling = [run for run in runs if run.record.command == "train"]
    shares = len(analyses) + len(sampling)

    def sample() -> Sample:
        return Sample(MOST_EPISODES // shares, MOST_BYTES // shares)

    def examine(analysis: Analysis) -> Examined:
        featured = analysis.consistency.most_uneven if analysis.consistency else []
        episodes = read_evaluated(analysis.evaluation, featured, sample())
        labelled = list(analysis.evaluation.folder.rows(BEHAVIOURS, LABELS))
        return Examined(analysis, episodes, average(labelled) if labelled else None)

    trained = [read_trained(run, sample()) for run in sampling]
    found = list(pairings(runs))
    comparisons = [compare(one) for one in found if isinstance(one, Pair)]
    unpaired = [one for one in found if isinstance(one, Unpaired)]
    return Findings(runs, list(map(examine, analyses)), comparisons, unpaired, trained)
