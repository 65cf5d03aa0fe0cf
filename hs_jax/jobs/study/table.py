"""A study's summary as plain text."""

from collections.abc import Mapping
from typing import Any

from hs_jax.analysis.columns import aligned
from hs_jax.core.terminal import printable
from hs_jax.jobs.evaluation.tables import points, with_interval

_HEADER = ["", "seeds", "score", "95% interval", "against", "difference", "95% interval"]
_LEGEND = (
    "Scores are in points. Intervals are Student's across seeds, each on its own; differences are paired by seed.\n"
    "Updates, tokens trained and seconds are those of one run's training."
)


def study_table(summary: Mapping[str, Any]) -> str:
    arms = summary["arms"]
    rows = [[*_HEADER, "updates", "tokens", "seconds", "paper"], *(_row(name, arm) for name, arm in arms.items())]
    filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    lines = aligned([[row[index] for index in filled] for row in rows])
    if len(cells := list(dict.fromkeys(cell for arm in arms.values() for cell in arm["cells"]))) > 1:
        scores = [[name, *(points(arm["cells"].get(c, {}).get("value")) for c in cells)] for name, arm in arms.items()]
        lines += ["", *aligned([["", *cells], *scores])]
    paper = [f"Paper: {summary['paper']}"] * bool(summary["paper"])
    return printable("\n".join([*lines, "", _LEGEND, *paper, *summary["notes"]]))


def _row(name: str, arm: Mapping[str, Any]) -> list[str]:
    difference = [arm["against"], *with_interval(arm["difference"], sign="+")] if arm["difference"] else [""] * 3
    spent = [f"{arm[key]:,.0f}" for key in ("updates", "tokens", "seconds")]
    paper = "" if arm["paper"] is None else f"{arm['paper']:.2f}"
    return [name, str(len(arm["seeds"])), *with_interval(arm["score"]), *difference, *spent, paper]
