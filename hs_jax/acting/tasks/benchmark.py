"""What the public benchmarks have in common, beyond being suites."""

import abc
from collections.abc import Iterable, Sequence
from pathlib import Path

from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.core.protocols import Task
from hs_jax.core.settings import Settings, TaskSettings


class Benchmark(abc.ABC):
    name: str
    size = 0  # How many tasks its owners publish. 0 if that is not known.
    mounts: Sequence[str] = ()  # For the agent's sandbox, as in `sandbox.mounts`.

    @abc.abstractmethod
    def __init__(self, path: Path, settings: TaskSettings) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def is_at(path: Path) -> bool:
        """Whether `path` looks like this format."""

    @abc.abstractmethod
    def ids(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def load(self, task_id: str, backstage: Backstage) -> Task:
        """Called for each episode. Loading starts nothing."""

    @abc.abstractmethod
    def inputs(self) -> Iterable[Path]:
        """What a worker needs a copy of."""

    @abc.abstractmethod
    def deviations(self, settings: Settings) -> list[str]:
        """How a score under these settings differs from the owners' protocol."""


def own_judge(settings: Settings, official: str) -> list[str]:
    """The deviation of every judged suite."""
    judge = f"The judge is {settings.judge.model}, with prompts of ours. The owners' is {official}."
    return [judge] if settings.judge.url else []
