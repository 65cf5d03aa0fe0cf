"""The grain pipeline of task-harness batches.

A batch is a pure function of the seed and its index, so the last trained step is the whole data position.
"""

from collections.abc import Sequence
from random import Random

import grain

from hs_jax.core.protocols import Assignment, Feedback
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import ScheduleSettings
from hs_jax.learning.schedule.assignment import harnesses_in_turn, nearest_harnesses, repeats_of


def task_batches(
    tasks: Sequence[str] | Sequence[int], batch_size: int, seed: int, mix: Sequence[tuple[Sequence[str], float]] = ()
) -> grain.MapDataset:
    """Endless batches of task ids. Each epoch holds every task once, in a new order.

    `mix` divides the tasks into sets with weights. Each set then has its own epochs, and that share of the draws.
    """
    if not mix:
        return _epochs(tasks, derive_seed(seed, "tasks")).batch(batch_size, batch_fn=list)
    sets = [_epochs(keys, derive_seed(seed, "tasks", index)) for index, (keys, _) in enumerate(mix)]
    return grain.MapDataset.mix(sets, [weight for _, weight in mix]).batch(batch_size, batch_fn=list)


def _epochs(tasks: Sequence[str] | Sequence[int], seed: int) -> grain.MapDataset:
    return grain.MapDataset.source(list(tasks)).shuffle(seed % 2**32).repeat()


class RepeatingScheduler:
    """Each batch of tasks comes K times in a row, and the kind of schedule says under which harnesses."""

    def __init__(
        self, batches: grain.MapDataset, harnesses: Sequence[str], settings: ScheduleSettings, seed: int
    ) -> None:
        self._harnesses = harnesses
        self._repeats = repeats_of(settings, len(harnesses))
        self._settings = settings
        self._seed = seed
        self._rounds = batches.map_with_index(self._plan_round)

    def initial_state(self) -> None:
        return None

    def assign(self, step: int, state: None) -> list[Assignment]:
        round_index, phase = divmod(step - 1, self._repeats)
        return [Assignment(task, harnesses[phase]) for task, harnesses in self._rounds[round_index]]

    def observe(self, state: None, feedback: Feedback) -> None:
        return state

    def _plan_round(self, index: int, tasks: Sequence[str]) -> list[tuple[str, list[str]]]:
        random = Random(derive_seed(self._seed, "harnesses", index))
        return [(task, self._meetings(slot, random)) for slot, task in enumerate(tasks, start=index * len(tasks))]

    def _meetings(self, slot: int, random: Random) -> list[str]:
        match self._settings.kind:
            case "nearest":
                return nearest_harnesses(self._harnesses, self._repeats, random, self._settings.ties == "random")
            case "random":
                return random.sample(self._harnesses, self._repeats)
            case "even":
                return harnesses_in_turn(self._harnesses, self._repeats, slot)
            case _:
                return [random.choice(self._harnesses)] * self._repeats
