"""A study's summary as a picture: each arm's seeds, mean and intervals, and beside them the paper's figure."""

from collections.abc import Mapping
from typing import Any

import jinja2

from hs_jax.analysis.report.charts import Axis
from hs_jax.jobs.study.plan import HELD_OUT


def draw(summary: Mapping[str, Any]) -> str:
    rows = [
        {
            "name": name,
            "mean": 100 * arm["score"]["value"],
            "bounds": [100 * bound for bound in arm["score"]["interval"] or ()],
            "over_tasks": [100 * bound for bound in arm["evaluations"][HELD_OUT]["score"]["over_tasks"] or ()],
            "seeds": [100 * run["score"] for run in arm["seeds"].values()],
            "paper": arm["paper"],
        }
        for name, arm in summary["arms"].items()
    ]
    papers = [row["paper"] for row in rows if row["paper"] is not None]
    loader = jinja2.PackageLoader("hs_jax.jobs.study", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("figure.svg.jinja").render(
        rows=rows,
        ours=Axis.spanning(
            (x for row in rows for x in (*row["bounds"], *row["over_tasks"], *row["seeds"])), least_step=1
        ),
        theirs=Axis.spanning(papers, least_step=1) if papers else None,
    )
