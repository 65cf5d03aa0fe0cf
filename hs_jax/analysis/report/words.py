"""Figures as text, and the plain-language summary at the top of the page."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hs_jax.analysis.report.analysis import Analysis, Comparison
from hs_jax.analysis.report.findings import Findings
from hs_jax.analysis.report.harnesses import FAMILIAR, HELD_OUT, LEVEL_NAMES, UNPERTURBED, WHITE_BOX
from hs_jax.analysis.report.runs import Run
from hs_jax.analysis.statistics import MIN_TASKS, Estimate
from hs_jax.core.design.perturbations import PERTURBATIONS

_MOST_GAPS = 3


class Sentence(NamedTuple):
    claim: str
    detail: str = ""
    show: dict[str, str] | None = None  # The filters of the episodes that bear it out.


def points(value: float | None, sign: str = "", digits: int = 1) -> str:
    if value is None:
        return "\N{EN DASH}"
    rounded = round(100 * value, digits) + 0.0  # Never minus zero.
    return f"{rounded:{sign if rounded else ''}.{digits}f}".replace("-", "\N{MINUS SIGN}")


def bounds(estimate: Estimate, sign: str = "") -> str:
    return "" if estimate.low is None else f"{points(estimate.low, sign)} to {points(estimate.high, sign)}"


def short(value: float) -> str:
    size, suffix = next(((n, s) for n, s in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(value) >= n), (1, ""))
    return f"{value / size:.4g}{suffix}".replace("-", "\N{MINUS SIGN}")


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def describe(term: str, added: Mapping[str, str] | None = None) -> str:
    """`added` names the user's own levels."""
    references = {f"{level[0]}0": f"harnesses without {level[0]}" for level in added or ()}
    names = {**references, **(added or {}), **LEVEL_NAMES}
    return " and ".join(names.get(level, level) for level in term.split())


def summarise(run: Run, findings: Findings) -> Iterator[Sentence]:
    if run.is_training and (done := run.steps_done) < run.config.get("train.steps", 0):
        yield Sentence("Training has not finished.", f"The model is at step {done} of {run.config['train.steps']}.")
    if not run.evaluations:
        advice = "Set eval.tasks to score the model under other harnesses." if run.is_training else ""
        yield Sentence("Nothing has been evaluated yet.", "" if run.config.get("eval.tasks") else advice)
        return
    last = run.evaluations[-1]
    if not last.is_finished:
        yield Sentence("This evaluation has not finished.", "Its figures are of the episodes so far.")
    yield from compared(run, findings)
    analysis = next(one.analysis for one in findings.examined if one.analysis.evaluation is last)
    yield from _dependence(analysis)
    yield from _gaps(analysis)
    scores = sorted((estimate.value, name) for name, estimate in analysis.harnesses.items() if estimate)
    if scores and scores[0][0] < scores[-1][0]:
        (low, worst), (high, best) = scores[0], scores[-1]
        claim = f"Harnesses range from {points(low)} to {points(high)}."
        detail = f"{worst} is lowest and {best} highest; chance widens such a range."
        yield Sentence(claim, detail, {"harness": f"name:{worst}"})
    if failed := sum(last.failures.values()):
        statuses = ", ".join(f"{count:,} {status}" for status, count in sorted(last.failures.items()))
        yield Sentence(f"The scores leave out {counted(failed, 'episode')}.", f"Not scored: {statuses}.")
    if last.notes.skipped:
        yield Sentence(f"The scores leave out {counted(len(last.notes.skipped), 'skipped task')}.")


def compared(run: Run, findings: Findings) -> Iterator[Sentence]:
    for one in findings.comparisons:
        if one.evaluation in run.evaluations and one.overall:
            subject = "The model" if one.evaluation is run.evaluations[-1] else f"At step {one.evaluation.step}, it"
            claim, detail, _ = _change(subject, one, one.overall, is_own=one.reference in run.evaluations)
            yield Sentence(claim, " ".join([detail, *one.notes]))
    for own, other, reason in findings.unpaired:
        if own is run:
            yield Sentence(f"Its evaluations are not comparable with those of {other.name}.", reason)


def _range(estimate: Estimate) -> str:
    return f"95% interval: {bounds(estimate, '+')}." if bounds(estimate) else "There are too few tasks for an interval."


def _change(subject: str, comparison: Comparison, change: Estimate, is_own: bool) -> Sentence:
    size, up, other = points(abs(change.value)), change.value > 0, comparison.reference.name
    if change.low is None:
        return Sentence(f"{subject} differs by {points(change.value, '+')} points from {other}.", _range(change))
    if not change.is_clear:
        claim = f"{subject} does not clearly differ from {f'step {comparison.reference.step}' if is_own else other}."
        return Sentence(claim, f"The difference is {points(change.value, '+')} points. {_range(change)}")
    if is_own:
        claim = f"Training {'raised' if up else 'lowered'} the score by {size} points."
    else:
        claim = f"{subject} is {size} points {'ahead of' if up else 'behind'} {other}."
    tasks = f"Better on {counted(comparison.better, 'task')}, worse on {comparison.worse}."
    return Sentence(claim, f"{_range(change)} {tasks}")


def _gaps(analysis: Analysis) -> Iterator[Sentence]:
    """The largest clear ones, as a transfer test may find nine."""
    clear = [(gap, gap.estimate) for gap in analysis.gaps if gap.estimate and gap.estimate.is_clear]
    clear.sort(key=lambda pair: -abs(pair[1].value))
    for gap, estimate in clear[:_MOST_GAPS]:
        known = PERTURBATIONS.get(gap.setting.removeprefix("+"))
        detail = f"{known.effect if known else ''} Against {_named(gap.reference)}.".lstrip()
        yield _moves(estimate, _named(gap.setting), detail, f"setting:{gap.setting}")
    if rest := clear[_MOST_GAPS:]:
        listed = ", ".join(f"{gap.setting} ({points(estimate.value, '+')})" for gap, estimate in rest)
        yield Sentence(f"{len(rest)} more {'gap is' if len(rest) == 1 else 'gaps are'} clear.", f"Under {listed}.")


def _moves(change: Estimate, under: str, detail: str, harness_filter: str) -> Sentence:
    verb, order = ("gains", "high") if change.value > 0 else ("loses", "low")
    claim = f"The model {verb} {points(abs(change.value))} points under {under}."
    return Sentence(claim, f"{detail} {_range(change)}", {"harness": harness_filter, "order": order})


def _named(setting: str) -> str:
    return f"{setting} harnesses" if setting in (FAMILIAR, HELD_OUT, WHITE_BOX, UNPERTURBED) else setting


def _dependence(analysis: Analysis) -> Iterator[Sentence]:
    if analysis.consistency and not analysis.consistency.uneven:  # Intervals of no width would claim a certainty.
        detail = "Tasks that the model always fails, or always solves, cannot show what it depends on."
        yield Sentence("Each task scored the same under every harness.", detail)
        return
    known = {name: estimate for name, estimate in analysis.effects.items() if estimate and estimate.low is not None}
    clear = sorted((name for name in known if known[name].is_clear), key=lambda name: -abs(known[name].value))
    for name in clear:
        own, base = (describe(level, analysis.evaluation.added_levels) for level in (name, f"{name[0]}0"))
        yield _moves(known[name], f"{name}: {own}", f"Against {base}.", f"level:{name}")
    if known and not clear:
        widest = max(abs(bound or 0) for estimate in known.values() for bound in (estimate.low, estimate.high))
        detail = f"Effects of up to {points(widest)} points cannot be ruled out."
        yield Sentence("No single component level clearly moves the score.", detail)
    elif analysis.effects and not known:
        advice = f"That takes {MIN_TASKS} tasks or more, under a set such as heldout18."
        yield Sentence("These results cannot say which component matters.", advice)
