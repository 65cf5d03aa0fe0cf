"""Summaries as plain text. Scores are shown in points, from 0 to 100."""

from collections.abc import Mapping
from typing import Any

from hs_jax.acting.tasks.coverage import describe_suite
from hs_jax.acting.tasks.needs import by_reason
from hs_jax.analysis.breakdown import commonest
from hs_jax.analysis.columns import aligned, one_line
from hs_jax.core.terminal import printable
from hs_jax.core.trajectory.episode import Status

Summary = Mapping[str, Any]


def summary_table(summary: Summary) -> str:
    k = str(summary["runs"])
    rates = (
        {"pass_at_k": "passed"} if k == "1" else {"pass_at_k": f"any of {k} passed", "pass_hat_k": f"all {k} passed"}
    )
    header = ["", "mean score", "95% interval", *rates.values(), "not scored"]

    def row(name: str, figures: Summary) -> list[str]:
        passes = [points(figures[key][k]["value"]) for key in rates]
        return [name, *with_interval(figures["pass_at_1"]), *passes, str(sum(figures["failures"].values()))]

    rows = [row(name, figures) for name, figures in summary["harnesses"].items()]
    lines = [
        *([f"Model: {checkpoint_name(summary)}"] if "model" in summary else []),
        *aligned([header, *rows, row("overall", summary)]),
        "",
        f"{_size(summary)}. The mean score counts partial credit. "
        f"A run has passed if it scores {100 * summary['pass_score']:g} or more.",
        f"Worst harness: {_worst(summary)}.",
    ]
    if summary["failures"]:
        lines += _caveats(summary)
    if "scores" in summary:
        lines += ["", *_sub_scores(summary)]
    if "suites" in summary:
        lines += ["", *suite_lines(summary["suites"]), *by_reason(summary["skipped"])]
    if "behaviours" in summary:
        lines += ["", *_behaviours(summary["behaviours"])]
    return printable("\n".join(lines))


def checkpoint_name(summary: Summary) -> str:
    return summary["model"] + ("" if summary["step"] is None else f", step {summary['step']}")


def before_and_after(title: str, before: Summary, after: Summary, change: Summary, step: int) -> str:
    def row(name: str, summary: Summary) -> list[str]:
        return [name, *with_interval(summary["pass_at_1"]), _worst(summary), str(sum(summary["failures"].values()))]

    rows = [
        ["", "mean score", "95% interval", "worst harness", "not scored"],
        row("before", before),
        row(f"after step {step}", after),
        ["change", *with_interval(change, sign="+"), "", ""],
    ]
    retry = ["Failed episodes have no score. Run again to retry them."] * bool(before["failures"] or after["failures"])
    return printable("\n".join([f"{title}: {_size(after)}", *aligned(rows), *retry]))


def headline(summary: Summary) -> str:
    return "mean score {} ({})".format(*with_interval(summary["pass_at_1"])) + f", worst harness {_worst(summary)}"


def suite_lines(suites: Mapping[str, Summary]) -> list[str]:
    def score(suite: Summary) -> str:
        return "mean score {} ({}) on ".format(*with_interval(suite["pass_at_1"])) if "pass_at_1" in suite else ""

    return [line for name, suite in suites.items() for line in describe_suite(name, suite, score(suite))]


def _sub_scores(summary: Summary) -> list[str]:
    """Overall, and in each suite if there are several."""
    names, left_out = commonest([summary["score_episodes"]])
    suites = summary["suites"] if len(summary["suites"]) > 1 else {}
    rows = [
        [
            one_line(name),
            *(points(figures.get("scores", {}).get(name)) for figures in (summary, *suites.values())),
            str(summary["score_episodes"][name]),
        ]
        for name in names
    ]
    more = [f"{left_out:,} more sub-scores, which no more episodes have than these, are in summary.json."]
    return [*aligned([["sub-score", "mean", *suites, "episodes"], *rows]), *more * bool(left_out)]


def _behaviours(behaviours: Summary) -> list[str]:
    rows = [[f"  {name.replace('_', ' ')}", points(score)] for name, score in behaviours["scores"].items()]
    lines = [f"Behaviours, model-labelled by {behaviours['judge']} on {behaviours['episodes']} episode(s):"]
    missing = [f"{behaviours['unlabelled']} more have no labels. Run again to retry them."]
    return [*lines, *aligned(rows), *missing * bool(behaviours["unlabelled"])]


def _caveats(summary: Summary) -> list[str]:
    failures, harnesses = summary["failures"], summary["harnesses"]
    counts = ", ".join(f"{count} {status}" for status, count in failures.items())
    retry = " Run again to retry them." if set(failures) != {Status.PROMPT_TOO_LONG} else ""
    lines = [f"Not scored: {counts}.{retry}"]
    if Status.PROMPT_TOO_LONG in failures:
        lines.append("For the long prompts, raise rollout.max_prompt_tokens in a new workdir.")
    lines.append("The figures are INCOMPLETE: the pass rates leave out each task and harness that lacks a run's score.")
    if unscored := [name for name, figures in harnesses.items() if figures["pass_at_1"]["value"] is None]:
        lines.append(f"Overall and worst leave out {', '.join(unscored)}, with no score at all.")
    return lines


def _size(summary: Summary) -> str:
    return f"{summary['tasks']} task(s) x {len(summary['harnesses'])} harness(es) x {summary['runs']} run(s)"


def _worst(summary: Summary) -> str:
    name = summary["worst_harness"]
    return f"{name} at {points(summary['harnesses'][name]['pass_at_1']['value'])}" if name else "-"


def with_interval(figure: Summary, sign: str = "") -> list[str]:
    bounds = " to ".join(points(bound, sign) for bound in figure["interval"] or [None])
    return [points(figure["value"], sign), bounds]


def points(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{100 * value:{sign}.1f}"
