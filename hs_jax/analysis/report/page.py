"""Fills the templates. All text is escaped, and the page's own policy lets it load nothing and run only its script."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from hs_jax.analysis.columns import one_line
from hs_jax.analysis.report import charts, conduct, harnesses, transcript, words
from hs_jax.analysis.report.analysis import Analysis
from hs_jax.analysis.report.findings import Findings
from hs_jax.analysis.report.runs import Run, positions
from hs_jax.analysis.statistics import MIN_TASKS, mean_of_known

_MOST_CATEGORIES, _MOST_COLUMNS = 12, 9


def render_page(findings: Findings) -> str:
    environment = _environment()
    assert environment.loader
    script, style = (environment.loader.get_source(environment, name)[0] for name in ("page.js", "page.css"))
    samples = [
        {"name": part.name, "read": part.sample.offered, "scope": part.scope, "entries": part.sample.entries}
        for part in findings.samples
    ]
    return environment.get_template("page.html").render(
        findings=findings,
        data={"samples": samples, "marks": conduct.MARKS},
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hs_jax.analysis.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {f.__name__: f for f in (words.points, words.bounds, words.short, words.counted)}
    environment.globals |= {"charts": charts, "conduct": conduct, "harnesses": harnesses, "words": words}
    environment.globals |= {"MIN_TASKS": MIN_TASKS, "MOST_CHARACTERS": transcript.MOST_CHARACTERS}
    environment.globals |= {f.__name__: f for f in (heat_map, score_tables, suites_with, one_line, config_differences)}
    return environment


def heat_map(analysis: Analysis) -> tuple[list[str], dict[str, list[float | None]]]:
    """The largest categories, and each harness's score in them, the lowest harness first."""
    evaluation = analysis.evaluation
    rows = positions(map(evaluation.category_of, evaluation.tasks))
    shown = sorted(sorted(rows, key=lambda name: -len(rows[name]))[:_MOST_CATEGORIES]) if len(rows) > 1 else []
    parts = [evaluation.cells, *(evaluation.cells[rows[name]] for name in shown)]
    means = np.column_stack([mean_of_known(part, axis=0) for part in parts])
    order = np.argsort(means[:, 0], kind="stable")
    return shown, {evaluation.harnesses[i]: [None if np.isnan(x) else float(x) for x in means[i]] for i in order}


def score_tables(findings: Findings) -> list[dict[str, list[str]]]:
    """The settings of each suite, in as many tables as fit the page's width. Perturbations come last."""
    groups: dict[tuple[bool, str], list[str]] = {}
    for suite, setting in dict.fromkeys(key for one in findings.examined for key in one.analysis.suites):
        groups.setdefault((setting.startswith("+"), suite), []).append(setting)
    if sum(map(len, groups.values())) <= _MOST_COLUMNS:
        return [{suite: groups.get((False, suite), []) + groups.get((True, suite), []) for _, suite in groups}]
    tables: list[dict[str, list[str]]] = []
    for (_, suite), settings in sorted(groups.items(), key=lambda item: item[0][0]):
        if not tables or suite in tables[-1] or sum(map(len, [*tables[-1].values(), settings])) > _MOST_COLUMNS:
            tables.append({})
        tables[-1][suite] = settings
    return tables


def suites_with(name: str, findings: Findings) -> list[str]:
    """The rows of a sub-score: "" for all suites, then each that has it, if several do."""
    found = (item for one in findings.examined for item in one.episodes.sub_scores.items())
    suites = sorted({suite for suite, own in found if name in own.means})
    return suites if len(suites) > 2 else [""]


def config_differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    shared = [key for key in runs[0].config if all(key in run.config for run in runs)]
    values = {key: [run.config[key] for run in runs] for key in shared}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}
