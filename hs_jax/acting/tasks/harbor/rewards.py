"""From Harbor's reward files to a grade."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean

from hs_jax.core.trajectory.episode import Grade, is_score

FORMULA = "harbor"


def parse_rewards(as_json: str | None, as_text: str | None) -> dict[str, float] | None:
    """`reward.json` comes before `reward.txt`. None if the one that counts holds no scores."""
    try:
        found = {"reward": float(as_text or "")} if as_json is None else json.loads(as_json)
        is_valid = found and all(isinstance(value, int | float) and is_score(value) for value in found.values())
        if is_valid and len(found) > 1 and not all(0 <= value <= 1 for value in found.values()):
            # These may be counts, whose mean would reward failing.
            found["reward"] = found["reward"] if "reward" in found else float(as_text or "")
            is_valid = is_score(found["reward"])
    except (ValueError, AttributeError, RecursionError):
        return None
    return {name: float(value) for name, value in found.items()} if is_valid else None


def grade_of(rewards: Mapping[str, float] | None, output: str) -> Grade:
    """The policy can keep tests from giving a reward, so that scores 0, where Harbor would report an error."""
    if rewards is None:
        return Grade(0.0, output=output, crashed=True, formula=FORMULA)
    scores = {name: value for name, value in rewards.items() if name != "reward"}
    return Grade(rewards["reward"] if "reward" in rewards else fmean(scores.values()), scores, output, formula=FORMULA)


def reaches(grade: Grade, least: float | Mapping[str, float] | None) -> bool:
    """Whether a step's grade lets the next step begin."""
    scores, bounds = {"reward": grade.reward, **grade.scores}, {"reward": least} if isinstance(least, float) else least
    return not grade.crashed and all(name in scores and scores[name] >= bound for name, bound in (bounds or {}).items())


def overall(grades: Sequence[Grade], names: Sequence[str], strategy: str, max_chars: int) -> Grade:
    """A step that was not reached counts 0. Otherwise a policy would gain by stopping after an easy one."""
    if names == [""]:
        return grades[0]
    rewards = dict.fromkeys(names, 0.0) | {name: grade.reward for name, grade in zip(names, grades, strict=False)}
    output = "\n".join(f"Step {name}:\n{grade.output}" for name, grade in zip(names, grades, strict=False))
    reward = fmean(rewards.values()) if strategy == "mean" else rewards[names[-1]]
    return Grade(reward, rewards, output[-max_chars:], any(grade.crashed for grade in grades), FORMULA)
