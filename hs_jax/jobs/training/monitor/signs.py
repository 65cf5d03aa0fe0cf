"""Signs that a run goes on but does not learn what it should.

Each is a function of the metrics so far and nothing else, so a resumed run is told the same at the same steps.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hs_jax.core.errors import first_few
from hs_jax.jobs.training.monitor.trends import Change, Rows, change, column, mean, spans, stretch, total

SILENT_STEPS, SILENT_GROUPS = 3, 6  # At the start of a run, these are enough if none had a signal.
MOSTLY_FLAT = 0.9
COLLAPSED = 0.1  # Of the entropy at the start.
OFTEN_CUT_OFF = 0.25
MORE_MALFORMED = 0.15
WIDE_GAP, GROWN_GAP = 0.1, 0.03  # Of the mean gap; bfloat16 alone stays below both.
REAL_GAIN = 0.05  # Of a reward that goes up to 1.
NEAR_THE_TOP = 0.85

_LONGER_REPLIES = "raise rollout.max_new_tokens"
_TOOL_MODEL = "set model.path to a model that was trained for tool use"


class Sign(NamedTuple):
    finding: str
    advice: str


def groups_without_signal(rows: Rows) -> Sign | None:
    if not any(row["advantage_abs_mean"] for row in rows):
        if len(rows) < SILENT_STEPS or total(rows, "groups") < SILENT_GROUPS:
            return None
        recent, finding = rows, f"No policy gradient for {len(rows)} steps"
    else:
        recent = stretch(reversed(rows), "groups_flat")
        flat, groups = total(recent, "groups_flat"), total(recent, "groups")
        if not recent or flat < MOSTLY_FLAT * groups or "critic_loss" in rows[-1]:  # A critic needs no group.
            return None
        finding = f"{flat} of the last {groups} groups gave no signal"
    cause, advice = _why_rewards_are_equal(recent)
    some_signal = any(row["advantage_abs_mean"] for row in recent)
    return Sign(f"{finding}, as {cause}", advice + ", or raise train.refill to replace such groups" * some_signal)


def _why_rewards_are_equal(rows: Rows) -> tuple[str, str]:
    failed, groups = total(rows, "episodes_failed"), total(rows, "groups")
    graded = total(rows, "episodes") - failed
    if failed > graded:
        return "most episodes fail before they are graded", "see their `error` in episodes/"
    if graded <= groups and "critic_loss" not in rows[-1]:
        return "each group has one rollout", "raise rollout.group_size"
    if total(rows, "grader_crashes") > graded / 2:
        return "most graders crash", "run `hs-jax tasks check`, or raise tasks.grader_seconds"
    if total(rows, "groups_all_pass") > groups / 2:
        return "the tasks are too easy", "put harder tasks in tasks.train"
    if mean(rows, "truncated_fraction") > 0.5:
        return "most replies are cut off", _LONGER_REPLIES
    if mean(rows, "malformed_fraction") > 0.5:
        return "most tool calls are malformed", _TOOL_MODEL
    if _ended_with(rows, "turn_limit") > graded / 2:
        return "most episodes run out of turns", "raise rollout.max_turns"
    if total(rows, "groups_all_fail") <= groups / 2:
        return "the rollouts of a group earn the same reward", "raise rollout.temperature"
    easier = "put easier tasks in tasks.train"
    if total(rows, "tool_calls") == 0:  # Not every task needs one.
        return "all rollouts fail and the model calls no tools", f"{easier}, or {_TOOL_MODEL}"
    return "the tasks are too hard", f"{easier}, or raise rollout.group_size"


def collapsing_entropy(rows: Rows) -> Sign | None:
    """A model that is still gaining, or that solves its tasks, has reason to grow sure of itself."""
    if not (recent := stretch(reversed(rows), "entropy")):
        return None
    start, now = mean(stretch(rows, "entropy"), "entropy"), mean(recent, "entropy")
    if now >= COLLAPSED * start or total(recent, "groups_all_pass") > total(recent, "groups") / 2:
        return None
    rewards = column(rows, "reward_mean")
    if any(_gain(change(rewards[-steps:])) >= REAL_GAIN for steps in (3 * len(recent), 6 * len(recent))):
        return None
    finding = f"Entropy has collapsed from {start:.2g} to {now:.2g}, so the model tries little that is new"
    return Sign(finding, "raise loss.entropy, or lower optimizer.learning_rate")


def replies_cut_off(rows: Rows) -> Sign | None:
    recent = stretch(reversed(rows), "truncated_fraction")
    if (share := mean(recent, "truncated_fraction")) < OFTEN_CUT_OFF:
        return None
    cut = share * sum(row["turns_mean"] * row["episodes"] for row in recent)
    advice = "raise rollout.max_response_tokens" if _ended_with(recent, "token_limit") > cut / 2 else _LONGER_REPLIES
    return Sign(f"{share:.0%} of the replies in the last {len(recent)} steps were cut off", advice)


def rising_malformed_calls(rows: Rows) -> Sign | None:
    for share in _sure_rises(rows, "malformed_fraction"):
        if share.rise >= max(MORE_MALFORMED, share.before / 2):
            finding = f"Malformed tool calls have risen from {share.before:.0%} to {share.after:.0%}"
            return Sign(finding, "lower optimizer.learning_rate, or raise loss.kl")
    return None


def growing_gap(rows: Rows) -> Sign | None:
    grown = (gap for gap in _sure_rises(rows, "logprob_gap_mean") if gap.after > max(GROWN_GAP, 2 * gap.before))
    if (now := mean(rows[-3:], "logprob_gap_mean")) > WIDE_GAP:
        finding = f"Sampler and trainer disagree, with log-probabilities that differ by {now:.2f} on average"
    elif gap := next(grown, None):
        finding = f"The log-probability gap of sampler and trainer has grown from {gap.before:.2g} to {gap.after:.2g}"
    else:
        return None
    if rows[-1].get("staleness_max"):
        return Sign(finding, "lower train.staleness or optimizer.learning_rate")
    return Sign(finding, "set model.dtype=float32, and check that the engine has the trainer's weights and temperature")


def reward_without_sub_score(rows: Rows) -> Sign | None:
    """Within each task set, or a shift in the mix would pass for learning."""
    names = sorted({name for row in rows for name in row.get("task_sets", ())})
    for name in names:
        for span in spans([row for row in rows if row.get("task_sets", {}).get(name, {}).get("scores")]):
            reward = change([row["task_sets"][name]["reward_mean"] for row in span])
            if reward.surely_rose and _gain(reward) >= REAL_GAIN and (stuck := list(_stuck_scores(span, name, reward))):
                where = f" on {name!r}" * (len(names) > 1)
                return Sign(
                    f"The reward{where} rose from {reward.before:.2f} to {reward.after:.2f} while "
                    f"{first_few(stuck)} did not, so the model may be farming a bonus",
                    "read some episodes, and change what tasks.grader pays for",
                )
    return None


def _stuck_scores(rows: Rows, task_set: str, reward: Change) -> Iterator[str]:
    for name in rows[-1]["task_sets"][task_set]["scores"]:
        means = column([row["task_sets"][task_set]["scores"] for row in rows], name)
        if len(means) < 0.8 * len(rows) or min(means) < 0:  # A check of a few tasks, or a penalty.
            continue
        top = max(column([row.get("scores_max", {}) for row in rows], name), default=0) or 1
        score = change(means)
        most_it_rose = (score.rise + 2 * score.error) / top
        if score.after < NEAR_THE_TOP * top and score.rise <= score.error and most_it_rose < _gain(reward) / 3:
            yield f"{name!r} ({score.before:.2f} to {score.after:.2f})"


def _sure_rises(rows: Rows, key: str) -> Iterator[Change]:
    changes = (change(column(span, key)) for span in spans([row for row in rows if row.get(key) is not None]))
    return (found for found in changes if found.surely_rose)


def _gain(reward: Change) -> float:
    return reward.rise / max(1, abs(reward.before), abs(reward.after))


def _ended_with(rows: Rows, status: str) -> int:
    return sum(row["statuses"].get(status, 0) for row in rows)


SIGNS: tuple[Callable[[Rows], Sign | None], ...] = (
    *(groups_without_signal, collapsing_entropy, replies_cut_off),
    *(rising_malformed_calls, growing_gap, reward_without_sub_score),
)
