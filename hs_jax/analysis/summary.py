"""The figures of `summary.json`. Each is a mean over tasks for each harness, then a mean over harnesses."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from hs_jax.analysis.scores import Scores
from hs_jax.analysis.statistics import as_json, mean_score, pass_rates
from hs_jax.workdir.layout import Result


def summarise(
    results: Sequence[Result], tasks: Sequence[str], harnesses: Sequence[str], runs: int, pass_score: float
) -> dict[str, Any]:
    def figures(among: Iterable[Result]) -> dict[str, Any]:
        return figures_of(Scores(among, tasks, harnesses), runs, pass_score)

    each = {name: figures(one for one in results if one.harness == name) for name in harnesses}
    known = {name: score for name, own in each.items() if (score := own["pass_at_1"]["value"]) is not None}
    return {
        "tasks": len(tasks),
        "runs": runs,
        "pass_score": pass_score,
        **figures(results),
        "worst_harness": min(known, key=known.__getitem__, default=None),
        "harnesses": each,
    }


def figures_of(scores: Scores, runs: int, pass_score: float) -> dict[str, Any]:
    def rate(k: int, which: int) -> dict[str, Any]:
        rates = scores.cells_of(
            scores.tasks, scores.harnesses, lambda rewards: pass_rates(rewards, k, pass_score)[which]
        )
        return as_json(mean_score(rates))

    return {
        "pass_at_1": as_json(mean_score(scores.cells)),
        "pass_at_k": {str(k): rate(k, 0) for k in range(1, runs + 1)},
        "pass_hat_k": {str(k): rate(k, 1) for k in range(1, runs + 1)},
        "episodes": len(scores.results),
        "statuses": dict(sorted(Counter(one.status for one in scores.results if one.reward is not None).items())),
        "failures": dict(sorted(scores.failures.items())),
    }
