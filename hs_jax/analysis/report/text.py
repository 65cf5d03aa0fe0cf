"""A comparison of runs, for a terminal."""

from hs_jax.analysis.columns import aligned, one_line
from hs_jax.analysis.report.findings import Findings
from hs_jax.analysis.report.words import bounds, compared, points
from hs_jax.analysis.statistics import mean_score
from hs_jax.core.terminal import printable


def render_comparison(findings: Findings) -> str:
    lines = [*_scores(findings), *_sub_scores(findings)]
    for run in findings.runs:
        said = [f"  {claim} {detail}" for claim, detail, _ in compared(run, findings)]
        said += ["  Nothing has been evaluated, so there is nothing to compare."] * (not run.evaluations)
        lines += ["", f"{run.name}:", *said] * bool(said)
    return printable("\n".join(lines).strip("\n").replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-"))


def _scores(findings: Findings) -> list[str]:
    """Of each run's ends, and of whatever is compared."""
    paired = {side for one in findings.comparisons for side in (one.evaluation, one.reference)}
    rows = [
        [
            one.name if run.is_training else f"{one.name} ({run.checkpoint})",
            *(points(score.value), bounds(score), str(score.tasks), str(len(one.harnesses))),
        ]
        for run in findings.runs
        for one in run.evaluations
        if (one in paired or one in run.ends) and (score := mean_score(one.cells))
    ]
    return aligned([["", "mean score", "95% interval", "tasks", "harnesses"], *rows]) if rows else []


def _sub_scores(findings: Findings) -> list[str]:
    names, left_out = findings.sub_scores
    columns = {one.episodes.name: one.episodes.sub_scores[""].means for one in findings.examined}
    rows = [[one_line(name), *(points(means.get(name)) for means in columns.values())] for name in names]
    more = [f"{left_out:,} more sub-scores, which no more episodes have than these, are in --out=FILE.csv."]
    return ["", *aligned([["sub-score", *columns], *rows]), *more * bool(left_out)] if names else []
