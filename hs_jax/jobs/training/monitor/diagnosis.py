"""Warnings for a run that goes on but is not learning, and the end of one whose episodes mostly fail."""

from collections.abc import Sequence

from hs_jax.acting.rollout.failures import describe_failures, lacks_its_image, stop_because_of
from hs_jax.core.trajectory.episode import Episode, Status
from hs_jax.jobs.training.monitor.signs import SIGNS
from hs_jax.jobs.training.monitor.trends import Rows

PATIENCE = 3  # Mostly failed steps before a stop.
REMIND_EVERY, SIGN_EVERY = 10, 50  # Steps between reminders of crashed graders, and of a sign that lasts.
QUIET_STEPS = 25  # A sign that comes and goes is new again only after this many without it.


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
        if len(failed) == len(episodes) and (step == 1 or not all(map(lacks_its_image, others))):
            raise stop_because_of(failed, summary)
        if self._bad_steps >= PATIENCE:
            raise stop_because_of(failed, f"{summary}, and most did in each of the {PATIENCE - 1} steps before")


def warnings_for(rows: Rows, episodes: Sequence[Episode]) -> list[str]:
    """What the user should hear after the last of `rows`, whose episodes these are."""
    warnings = []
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
    return warnings + signs_to_tell(rows)


def signs_to_tell(rows: Rows) -> list[str]:
    """A sign is told when it appears, and now and again while it lasts. Two with the same advice are one."""
    findings: dict[str, str] = {}
    for look in SIGNS:
        if sign := look(rows):
            ages = range(1, min(QUIET_STEPS + 1, len(rows)))
            is_new = not any(look(rows[:-age]) for age in ages)
            if is_new or (len(rows) % SIGN_EVERY == 0 and any(look(rows[:-age]) for age in ages[REMIND_EVERY:])):
                findings.setdefault(sign.advice, sign.finding)
    return [f"{finding}: {advice}." for advice, finding in findings.items()]
