"""A report's figures as one long CSV table, with scores from 0 to 1."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from hs_jax.analysis.report.analysis import Comparison, Figures
from hs_jax.analysis.report.conduct import RATES, STYLES, ratio
from hs_jax.analysis.report.findings import Examined, Findings
from hs_jax.analysis.statistics import Estimate, mean_score
from hs_jax.core.config import flatten

COLUMNS = ("source", "table", "row", "column", "value", "low", "high", "tasks")
_NO_FIGURES = ("step", "format_version")
_Row = tuple[str, Any, str, Estimate | float | None]  # Table, row, column, figure.


def render_csv(findings: Findings) -> str:
    sources = [(one.analysis.evaluation.name, _evaluation_rows(one)) for one in findings.examined]
    sources += [(one.evaluation.name, _comparison_rows(one)) for one in findings.comparisons]
    for run, other, reason in findings.unpaired:
        sources.append((run.name, iter([("not comparable", reason, other.name, None)])))
    for run in findings.runs:
        metrics = [("metrics", row["step"], *item) for row in run.metrics for item in flatten(row, "/").items()]
        metrics = [row for row in metrics if isinstance(row[3], int | float) and row[2] not in _NO_FIGURES]
        metrics += [("evaluations", one.step, "", mean_score(one.cells)) for one in run.evaluations if run.is_training]
        sources.append((run.name, iter(metrics)))
    text = io.StringIO()
    text.write("\ufeff")  # Without the mark, Excel does not read UTF-8.
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for source, rows in sources:
        for *names, figure in rows:
            value, *rest = figure if isinstance(figure, Estimate) else (figure, None, None, None)
            writer.writerow([*map(as_text, (source, *names)), None if value is None else float(value), *rest])
    return text.getvalue()


def as_text(cell: object) -> str:
    """A spreadsheet would run text that begins like a formula, as the name of every perturbation does."""
    text = str(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _table(table: str, figures: Figures, column: str = "") -> Iterator[_Row]:
    return ((table, name, column, estimate) for name, estimate in figures.items())


def _evaluation_rows(examined: Examined) -> Iterator[_Row]:
    analysis, behaviours = examined.analysis, examined.behaviours
    yield "overall", "", "", analysis.overall
    yield from (("suites", suite, setting, estimate) for (suite, setting), estimate in analysis.suites.items())
    for suite, found in examined.episodes.sub_scores.items():
        yield from (("sub-scores", name, suite, mean) for name, mean in found.means.items())
        yield from (("episodes with the sub-score", name, suite, count) for name, count in found.episodes.items())
    notes = analysis.evaluation.notes
    yield from (
        ("official protocol", name, " ".join(one.deviations), one.official) for name, one in notes.suites.items()
    )
    yield from (("skipped", task, reason, None) for task, reason in notes.skipped.items())
    yield from (("not scored", status, "", count) for status, count in sorted(analysis.evaluation.failures.items()))
    for table in ("settings", "harnesses", "categories", "effects", "interactions"):
        yield from _table(table, getattr(analysis, table))
    yield from (("gaps", *gap) for gap in analysis.gaps)
    if consistency := analysis.consistency:
        yield "consistency", "", "across harnesses", consistency.across_harnesses
        yield "consistency", "", "across runs", consistency.across_runs
        yield from (("consistency", task, "across harnesses", value) for task, value in consistency.tasks.items())
    for harness, counts in {"": examined.conduct, **dict(sorted(examined.episodes.conduct.items()))}.items():
        yield from (("conduct", harness, rate.title, ratio(counts, rate.part, rate.among)) for rate in RATES)
        yield from (("tool use", harness, style, ratio(counts, f"reward with {style}", style)) for style in STYLES)
    for harness, scores in ({"": behaviours.overall, **behaviours.harnesses} if behaviours else {}).items():
        yield from (("model-labelled behaviours", harness, *score) for score in scores.items())
    for (task, harness), rewards in sorted(analysis.evaluation.rewards.items()):
        yield from (("episodes", task, harness, reward) for reward in rewards)


def _comparison_rows(comparison: Comparison) -> Iterator[_Row]:
    reference = comparison.reference.name
    yield "change", "", reference, comparison.overall
    yield from (("notes on the change", note, reference, None) for note in comparison.notes)
    for table in ("suites", "settings", "categories", "effects"):
        yield from _table(f"change in {table}", getattr(comparison, table), reference)
