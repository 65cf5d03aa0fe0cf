"""`train.refill`: dynamic sampling (DAPO, arXiv 2503.14476). A group without signal gives way to one of another task.

The new group has the harness and the size of the old, so a batch keeps its shape and the schedule its harnesses.
Each round waits for the one before it, so nothing depends on the order in which episodes arrive.
"""

import functools
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Assignment
from hs_jax.core.settings import Settings
from hs_jax.core.trajectory.episode import Episode
from hs_jax.learning.schedule.pipeline import task_batches
from hs_jax.learning.update.advantages import group_advantages


def check_refill(settings: Settings, tasks: int) -> None:
    reasons = {
        "PPO also learns from groups with equal rewards": settings.loss.algorithm == "ppo",
        "with rollout.group_size=1 no group has a signal": settings.rollout.group_size == 1,
        "it would train on tasks that schedule.plugin did not choose": settings.schedule.plugin,
        f"train.tasks_per_step leaves none of the {tasks} tasks to refill with": tasks <= settings.train.tasks_per_step,
    }
    if settings.train.refill and (reason := next((reason for reason, holds in reasons.items() if holds), "")):
        raise UserError(f"train.refill cannot be used here: {reason}. Set it to 0.")


def stand_ins_of(sets: Sequence[Sequence[str]], batch_size: int, seed: int) -> Callable[[str], Iterator[str]]:
    """One pass over each set. A task is replaced from its own, so that a mix keeps its weights."""

    @functools.cache
    def one_pass(index: int) -> Iterator[str]:
        batches = task_batches(sets[index], batch_size, seed)
        return (task for number in range(math.ceil(len(sets[index]) / batch_size)) for task in batches[number])

    return lambda task: one_pass(next(index for index, tasks in enumerate(sets) if task in tasks))


async def sample_with_refills(
    sample: Callable[[Sequence[Assignment]], Awaitable[list[Episode]]],
    assignments: Sequence[Assignment],
    further_tasks: Callable[[str], Iterator[str]],
    rounds: int,
) -> list[Episode]:
    """Every episode that was sampled, with those that are not to be trained `set_aside`.

    `further_tasks` gives the stream of stand-ins for a task. An assigned group stays if no round finds a better one.
    """
    episodes, sizes = await sample(assignments), Counter(assignments)
    if not rounds or all(episode.grade is None for episode in episodes):  # More tasks would not mend a failure.
        return episodes
    seen = {pair.task for pair in assignments}
    trained, informative = set(sizes), _with_signal(episodes)
    wanting = [pair for pair in sizes if pair not in informative]
    for _ in range(rounds):
        stand_ins = {}
        for pair in wanting:
            if task := next((task for task in further_tasks(pair.task) if task not in seen), None):
                seen.add(task)
                stand_ins[pair] = Assignment(task, pair.harness)
        if not stand_ins:
            break
        more = await sample([new for old, new in stand_ins.items() for _ in range(sizes[old])])
        episodes, informative = episodes + more, _with_signal(more)
        found = {old: new for old, new in stand_ins.items() if new in informative}
        trained = trained.difference(found).union(found.values())
        wanting = [pair for pair in wanting if pair not in found]
    return [replace(episode, set_aside=_pair_of(episode) not in trained) for episode in episodes]


def count_refilled(episodes: Sequence[Episode], assignments: Sequence[Assignment]) -> int:
    return len({_pair_of(episode) for episode in episodes if episode.set_aside}.intersection(assignments))


def _with_signal(episodes: Sequence[Episode]) -> set[Assignment]:
    advantages = group_advantages([episode.reward for episode in episodes], [episode.group for episode in episodes])
    return {_pair_of(e) for e, advantage in zip(episodes, advantages, strict=True) if advantage and not e.dropped}


def _pair_of(episode: Episode) -> Assignment:
    return Assignment(episode.task, episode.harness)
