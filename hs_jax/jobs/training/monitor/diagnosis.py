"""Warnings for a run that goes on but is not learning, and the end of one whose episodes mostly fail."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from hs_jax.acting.rollout.failures import describe_failures, stop_because_of
from hs_jax.core.trajectory.episode import Episode, Status

PATIENCE = 3  # Steps without a gradient before the first warning, and mostly failed steps before a stop.
REMIND_EVERY = 10
GAP_TOLERANCE = 0.1  # Of the mean gap; bfloat16 alone stays well below.

Row = Mapping[str, Any]


class FailureWatch:
    """Stops a run that would use up its assignments without training them."""

    def __init__(self) -> None:
        self._bad_steps = 0

    def check(self, step: int, episodes: Sequence[Episode]) -> None:
        failed = [episode for episode in episodes if episode.grade is None]
        # A long prompt belongs to its task, and no resume may raise the limit. So it counts only at the start.
        others = [episode for episode in failed if episode.status is not Status.PROMPT_TOO_LONG]
        self._bad_steps = self._bad_steps + 1 if 2 * len(failed if step <= PATIENCE else others) > len(episodes) else 0
        summary = f"Step {step}: {len(failed)} of {len(episodes)} episodes failed"
        if len(failed) == len(episodes) and (others or step == 1):
            raise stop_because_of(failed, summary)
        if self._bad_steps >= PATIENCE:
            raise stop_because_of(failed, f"{summary}, and most did in each of the {PATIENCE - 1} steps before")


def warnings_for(rows: Sequence[Row], episodes: Sequence[Episode]) -> list[str]:
    """What the user should hear after the last of `rows`, whose episodes these are."""
    row, warnings = rows[-1], []
    if failed := [episode for episode in episodes if episode.grade is None]:
        warnings.append(
            f"{len(failed)} of {len(episodes)} episodes failed: {describe_failures(failed)}\n"
            "They are left out of the baseline and the loss."
        )
    if dropped := [episode for episode in episodes if episode.dropped]:
        warnings.append(
            f"{len(dropped)} of {len(episodes)} episodes have more than rollout.max_dead_leaves dead leaves, and are "
            f"not trained. The first: {dropped[0].task} under {dropped[0].harness}."
        )
    crashes = [episode.grade.output for episode in episodes if episode.grade and episode.grade.crashed]
    # Some real checkers crash on every unsolved workspace, so this is not said at every step.
    if crashes and (len(rows) % REMIND_EVERY == 0 or not any(past["grader_crashes"] for past in rows[:-1])):
        warnings.append(
            f"In {len(crashes)} of {len(episodes)} episodes the grader crashed or hung, and its 0 is trained on. "
            f"The first said: {crashes[0].strip()[-300:]}"
        )
    if (row["logprob_gap_mean"] or 0) > GAP_TOLERANCE:
        warnings.append(
            f"Sampler and trainer disagree: their log-probabilities differ by {row['logprob_gap_mean']:.2f} on "
            "average. Check that the engine has the trainer's weights, temperature and vocabulary."
            + " The weights may also move too far for this train.staleness."
            * bool(row.get("staleness_max"))
        )
    streak = next((age for age, past in enumerate(reversed(rows)) if past["advantage_abs_mean"]), len(rows))
    if streak >= PATIENCE and (streak - PATIENCE) % REMIND_EVERY == 0:
        warnings.append(f"No policy gradient for {streak} steps. {_likeliest_cause(rows[-PATIENCE:])}")
    return warnings


def _likeliest_cause(rows: Sequence[Row]) -> str:
    def total(key: str) -> float:
        return sum(row[key] or 0 for row in rows)

    graded = total("episodes") - total("episodes_failed")
    at_turn_limit = sum(row["statuses"].get("turn_limit", 0) for row in rows)
    if total("episodes_failed") > graded:
        return "Most episodes fail before they are graded: see their `error` in episodes/."
    if graded <= total("groups") and "critic_loss" not in rows[-1]:
        return "Each group has one rollout, so there is nothing to compare: raise rollout.group_size."
    if total("grader_crashes") > graded / 2:
        return "Most graders crash: run `hs-jax tasks check` on these tasks."
    if total("groups_all_pass") > total("groups") / 2:
        return "Every rollout passes: use harder tasks."
    if fmean(row["truncated_fraction"] or 0 for row in rows) > 0.5:
        return "Most replies are cut off: raise rollout.max_new_tokens."
    if total("unparsed_calls") > total("tool_calls"):
        return "Most tool calls cannot be read: use a model that was trained for tool use."
    if total("tool_calls") == 0:
        return "The model calls no tools: use a model that was trained for tool use."
    if at_turn_limit > graded / 2:
        return "Most episodes run out of turns: raise rollout.max_turns."
    if total("groups_all_fail") > total("groups") / 2:
        return "Every rollout fails: use easier tasks, a stronger model or a larger rollout.group_size."
    return "The rollouts of each group earn the same reward: raise rollout.temperature, or grade more finely."
