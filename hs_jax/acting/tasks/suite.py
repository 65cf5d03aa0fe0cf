"""The one kind of suite that the rest of the code knows. A user's `Suite` is wrapped into one."""

import abc
import dataclasses
import numbers
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from hs_jax.acting.plain.tools import as_tool
from hs_jax.acting.sandbox.files import is_folder
from hs_jax.acting.sandbox.spec import Recipe
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.grader_limit import with_grader_time_limit
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import describe_failure
from hs_jax.core.protocols import File, Suite, Task
from hs_jax.core.settings import Settings, TaskSettings

OWN_CLOCK = "A task's time limit leaves out the wait for the model, and is at most rollout.max_seconds."


class TaskSuite(abc.ABC):
    name: str
    size = 0  # How many tasks its owners publish. 0 if that is not known.
    mounts: Sequence[str] = ()  # For the agent's sandbox, as in `sandbox.mounts`.
    needs_extras = True  # Its tasks may use more of the sandbox than a shell and a bare Python.
    has_own_images = False  # Each of its tasks does, so none uses `sandbox.image`.
    unread: Sequence[Path] = ()  # What looks as if it was meant to be a task, or a part of one, and is not.

    @abc.abstractmethod
    def ids(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def load(self, task_id: str, backstage: Backstage) -> Task:
        """Called for each episode. Loading starts nothing, and the task's grader keeps to its own time limit."""

    def first_files(self, task_id: str, task: Task) -> Sequence[File] | None:
        """The task's files as the first release loaded them, for `Catalog.fingerprint`. None if it missed the task."""
        return *task.files, *task.grader_files

    def where(self, task_id: str) -> str:
        """For a message."""
        return f"{self.name}/{task_id}"

    def later_metadata(self, task_id: str) -> Collection[str]:
        """The keys of a task's metadata that stored fingerprints leave out."""
        return ()

    def image_of(self, task_id: str) -> Recipe | None:
        """If it has to be built or pulled."""
        return None

    def asks_for_network(self, task_id: str) -> bool:
        """Such a task runs without it too. One that cannot has it among its `needs`."""
        return False

    def inputs(self) -> Iterable[Path]:
        """What a worker needs a copy of."""
        return ()

    def deviations(self, settings: Settings) -> list[str]:
        """How a score under these settings differs from the owners' protocol."""
        return []


class PluginSuite(TaskSuite):
    def __init__(self, own: Suite, settings: TaskSettings) -> None:
        self.name, self._own, self._seconds = own.name, own, settings.grader_seconds

    def ids(self) -> Sequence[str]:
        return self._own.ids()

    def load(self, task_id: str, backstage: Backstage) -> Task:
        try:
            task = self._own.load(task_id)
        except (UserError, OSError):
            raise
        except Exception as error:
            raise UserError(f"{self.name}/{task_id} cannot be loaded: {describe_failure(error)}") from error
        if not task.workspace and (task.files or task.grader_files or task.solution):
            raise UserError(f"{self.name}/{task_id}: a Task with files needs a workspace.")
        if any(isinstance(file.content, str) for file in task.files):
            raise UserError(f"{self.name}/{task_id}: a File's content must be bytes. Use text.encode().")
        if folder := next((file.path for file in task.files if is_folder(file) and file.content), None):
            raise UserError(f"{self.name}/{task_id}: {folder} is a folder, so it cannot have content.")
        if any(isinstance(tool, type) for tool in task.tools):
            raise UserError(f"{self.name}/{task_id}: a Task's tools must be instances, as in tools=(MyTool(),).")
        if not (isinstance(task.max_seconds, numbers.Real) and task.max_seconds > 0):
            raise UserError(f"{self.name}/{task_id}: max_seconds must be a number above 0, not {task.max_seconds!r}.")
        return with_grader_time_limit(dataclasses.replace(task, tools=tuple(map(as_tool, task.tools))), self._seconds)


def own_judge(settings: Settings, official: str) -> list[str]:
    """The deviation of every judged suite."""
    judge = f"The judge is {settings.judge.model}, with prompts of ours. The owners' is {official}."
    return [judge] if settings.judge.url else []
