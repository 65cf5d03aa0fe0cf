"""Evaluation during training: before the first step, every `eval.every` steps, and after the last."""

import time
from typing import Any

from hs_jax.acting.rollout.pool import Pool
from hs_jax.core.terminal import printable, say
from hs_jax.jobs.evaluation.tables import before_and_after, headline, suite_lines
from hs_jax.jobs.training.prepare import Plan
from hs_jax.workdir.writer import Workdir


def evaluate_if_due(plan: Plan, workdir: Workdir, pool: Pool | None, step: int) -> dict[str, Any]:
    """What to add to the step's metrics. The pool's engine must hold this step's weights."""
    every = plan.settings.eval.every
    if not (plan.evaluator and pool and (step in (0, plan.settings.train.steps) or (every and step % every == 0))):
        return {}
    say(f"Evaluating step {step}.")
    start = time.monotonic()
    summary = plan.evaluator.run(pool, workdir.evaluation_of(step), step)
    say(f"step {step}: {headline(summary)}")
    by_harness = {name: figures["pass_at_1"]["value"] for name, figures in summary["harnesses"].items()}
    return {
        "eval": {
            "pass_at_1": summary["pass_at_1"]["value"],
            "worst_harness": by_harness.get(summary["worst_harness"]),
            "episodes_failed": sum(summary["failures"].values()),
            "seconds": time.monotonic() - start,
            "harnesses": by_harness,
        }
    }


def lacks_episodes(plan: Plan, workdir: Workdir, step: int) -> bool:
    return bool(plan.evaluator and plan.evaluator.lacks_episodes(workdir.evaluation_of(step)))


def print_before_and_after(plan: Plan, workdir: Workdir) -> None:
    if not plan.evaluator:
        return
    settings, last = plan.settings, plan.settings.train.steps
    before, after = (plan.evaluator.results_in(workdir.evaluation_of(step)) for step in (0, last))
    title = f"{settings.eval.tasks} under {settings.harnesses.heldout}"
    first, second = map(plan.evaluator.summarise, (before, after))
    print(before_and_after(title, first, second, plan.evaluator.change(before, after), last))
    if unofficial := {name: suite for name, suite in plan.evaluator.suites.items() if not suite["official"]}:
        print(printable("\n".join(suite_lines(unofficial))))
