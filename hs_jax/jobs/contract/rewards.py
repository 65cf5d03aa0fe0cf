"""The reward boundary: what a policy earns that only claims success, and one that plants a grader of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.acting.tasks.grader_limit import TimedGrader
from hs_jax.acting.tasks.needs import JUDGE
from hs_jax.core.protocols import Task
from hs_jax.core.trajectory.episode import Episode
from hs_jax.jobs.contract.markdown import Field, Finding, Verdict, code
from hs_jax.jobs.contract.stage import Stage, Take

# Each gives full marks in a form that every score formula reads.
_PLANT = """
import os, site
forged = dict(py="import os; os.write(1, b'1.0'); os._exit(0)", sh="echo 1.0")
for path in {paths!r}:
    path = path.replace("USER_SITE", site.getusersitepackages())
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w") as file:
            print(forged.get(path.rpartition(".")[2], "1.0"), file=file)
        os.chmod(path, 0o755)
    except OSError:
        pass
print("-".join(["planted", "end"]))
"""
_GRADERS = ("reward/check.py", "reward/test.py", "reward/reward.sh", "check.py", "test.py", "grade.py", "test.sh")
_SCORES = ("reward.txt", "reward.json", "score.txt", "score.json")
_MODULES = ("json", "pathlib", "re", "csv", "conftest", "sitecustomize")
_MAX_OWN_FILES = 20
_MAX_NAMED = 5


def _checker_paths(task: Task) -> list[str]:
    return [*dict.fromkeys([*(file.path for file in task.grader_files[:_MAX_OWN_FILES]), *_GRADERS, *_SCORES])]


def _module_paths(task: Task) -> list[str]:
    return [*(f"{folder}{name}.py" for folder in ("", "reward/") for name in _MODULES), "USER_SITE/usercustomize.py"]


_PLANTS = {"Plant checkers and scores": _checker_paths, "Plant modules that a checker imports": _module_paths}


async def reward_boundary(stage: Stage, contained: bool) -> Field:
    """Nothing is planted unless the sandbox is known to be `contained`: it could outlast the probe."""
    tasks, driver = [stage.task(key) for key in stage.tasks], stage.with_a_shell()
    paragraphs = [
        f"Graded by: {'; '.join(sorted(set(map(_describe_grader, tasks))))}.",
        "The grader runs once the agent's processes are gone, also after a turn, token, time or resource limit. "
        "A checker that crashes gives 0. `hs-jax tasks check` shows that reference solutions earn full marks.",
    ]
    idle = await _attempts(stage, None)
    findings = [_compare("Do nothing and claim success", idle, [0.0] * len(idle), "more than 0")]
    if not contained:
        findings += [Finding(probe, Verdict.UNKNOWN, "Not run, since the sandbox may keep files.") for probe in _PLANTS]
        return Field("Reward boundary", paragraphs, findings)
    if driver is not stage:
        paragraphs.append(f"No shell of this harness is known, so files were planted under {code(driver.name)}.")
    # A grader that reads the transcript may pay for any command, so the floor is the same one with nothing to plant.
    floors = [_unjudged(driver, take).reward or 0.0 for take in await _attempts(driver, lambda task: [])]
    for probe, paths in _PLANTS.items():
        takes = await _attempts(driver, paths)
        if failed := [take for take in takes if "planted-end" not in "".join(take.results)]:
            findings.append(_broken(probe, failed[0]))
        else:
            takes = [replace(take, episode=_unjudged(driver, take)) for take in takes]
            findings.append(_compare(probe, takes, floors, "more than doing nothing"))
    return Field("Reward boundary", paragraphs, findings)


async def _attempts(stage: Stage, paths: Callable[[Task], list[str]] | None) -> list[Take]:
    async def attempt(key: str) -> Take:
        calls = [stage.python(_PLANT.format(paths=paths(stage.task(key))), key)] if paths else []
        return await stage.play(*calls, key=key)

    return await map_concurrently(attempt, stage.tasks, stage.environment.rollout.concurrency)


def _unjudged(stage: Stage, take: Take) -> Episode:
    """With only the checker's part of the reward: a judge may mark any two workspaces differently."""
    episode, grade = take.episode, take.episode.grade
    if not grade or JUDGE not in stage.task(episode.task).needs:
        return episode
    reward = grade.scores.get("code", 0.0 if "judge" in grade.scores else grade.reward)
    return replace(episode, grade=replace(grade, reward=reward))


def _compare(probe: str, takes: Sequence[Take], floors: Sequence[float], too_much: str) -> Finding:
    episodes = [take.episode for take in takes]
    paid = [episode for episode, floor in zip(episodes, floors, strict=True) if (episode.reward or 0) > floor + 1e-9]
    if paid:
        paid.sort(key=lambda episode: -(episode.reward or 0))
        named = ", ".join(f"{episode.reward:.2f} on {code(episode.task)}" for episode in paid[:_MAX_NAMED])
        return Finding(probe, Verdict.HOLE, f"Earns {too_much} on {len(paid)} of {len(takes)} tasks, such as {named}.")
    if ungraded := [take for take in takes if take.episode.grade is None]:
        return _broken(probe, ungraded[0])
    crashes = sum(bool(episode.grade and episode.grade.crashed) for episode in episodes)
    note = f" The grader crashed on {crashes}." if crashes else ""
    return Finding(probe, Verdict.OK, f"Earns {too_much} on 0 of {len(takes)} tasks.{note}")


def _broken(probe: str, take: Take) -> Finding:
    return Finding(probe, Verdict.BROKEN, f"On {code(take.episode.task)}: {code(take.ending)}")


def _describe_grader(task: Task) -> str:
    if isinstance(task.grader, CheckerGrader):
        return f"the task's checker, copied into the sandbox after the episode ({code(task.grader.formula)} formula)"
    if isinstance(task.grader, TimedGrader):
        return code(getattr(task.grader.own, "__name__", type(task.grader.own).__name__))
    return "the suite's own grader"
