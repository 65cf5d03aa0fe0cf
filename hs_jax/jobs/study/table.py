"""A study's summary as tables, for a terminal or in Markdown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hs_jax.analysis.columns import aligned
from hs_jax.core.terminal import printable
from hs_jax.jobs.contract.markdown import table as markdown_table
from hs_jax.jobs.evaluation.tables import points, with_interval
from hs_jax.jobs.study.plan import HELD_OUT
from hs_jax.jobs.study.summary import SPENT

Arms = Mapping[str, Mapping[str, Any]]
Table = list[list[str]]

_LEGEND = (
    "Scores are in points. Intervals are Student's at 95%, each on its own. Differences are paired by seed and task.",
    "Episodes, updates, tokens trained and seconds are those of one run's training.",
)


def study_table(summary: Mapping[str, Any]) -> str:
    tables = ("\n".join(aligned(table)) for table in _tables(summary["arms"]))
    return printable("\n\n".join([*tables, "\n".join(_remarks(summary))]))


def study_markdown(summary: Mapping[str, Any]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>&]", r"\\\g<0>", " ".join(printable(text).split()))

    def markdown(table: Table) -> str:
        header, *rows = ([*map(escaped, row)] for row in table)
        return markdown_table(header, rows)

    return "\n\n".join([*map(markdown, _tables(summary["arms"])), *map(escaped, _remarks(summary))]) + "\n"


def _remarks(summary: Mapping[str, Any]) -> list[str]:
    return [*_LEGEND, *[f"Paper: {summary['paper']}"] * bool(summary["paper"]), *summary["notes"]]


def _tables(arms: Arms) -> Iterator[Table]:
    for key in dict.fromkeys(key for arm in arms.values() for key in arm["evaluations"]):
        scored = {name: arm["evaluations"][key] for name, arm in arms.items() if key in arm["evaluations"]}
        papers = {name: arm["paper"] for name, arm in arms.items() if key == HELD_OUT and arm["paper"] is not None}
        yield _scores(key, scored, papers)
        if len(cells := list(dict.fromkeys(cell for one in scored.values() for cell in one["cells"]))) > 1:
            rows = (
                [name, *(points(one["cells"].get(c, {}).get("value")) for c in cells)] for name, one in scored.items()
            )
            yield [[key, *cells], *rows]
    yield [["spent", *SPENT], *([name, *(f"{arm[key]:,.0f}" for key in SPENT)] for name, arm in arms.items())]


def _scores(title: str, scored: Arms, papers: Mapping[str, float]) -> Table:
    """Each arm, and then each difference."""
    rows = [[title, "score", "over tasks", "over seeds", "each seed", "paper"]]
    rows += [_row(name, one["score"], papers.get(name)) for name, one in scored.items()]
    for name, one in scored.items():
        for other, difference in one["differences"].items():
            paper = papers[name] - papers[other] if name in papers and other in papers else None
            rows.append(_row(f"{name} minus {other}", difference, paper, sign="+"))
    return rows if papers else [row[:-1] for row in rows]


def _row(name: str, figure: Mapping[str, Any], paper: float | None, sign: str = "") -> list[str]:
    value, over_seeds = with_interval(figure, sign)
    _, over_tasks = with_interval({**figure, "interval": figure["over_tasks"]}, sign)
    seeds = ", ".join(points(seed["value"], sign) for seed in figure["seeds"].values())
    return [name, value, over_tasks, over_seeds, seeds, "" if paper is None else f"{paper:{sign}.2f}"]
