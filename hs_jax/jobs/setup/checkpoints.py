"""Asynchronous Orbax checkpoints. Each holds the weights and optimiser of each model, and the scheduler's state."""

import contextlib
import logging
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from hs_jax.core.errors import REFUSALS, UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.formats import check_version, stamped
from hs_jax.core.files.logs import DiskFullError, explaining_a_full_disk, lack_of_room
from hs_jax.core.settings import CheckpointSettings
from hs_jax.learning.update.state import TrainState, from_named, to_named

_NO_DAMAGE = (MemoryError, jax.errors.JaxRuntimeError)
_PREFIX = {"policy": "", "critic": "critic_"}
_WRITER_SECONDS = 30  # One that waits for a lost host would hold back the error.


def _refusal(error: BaseException | None) -> str:
    """The system's words, if it will not let a file be written. Tensorstore gives only those, in a `ValueError`."""
    said = str(error) if isinstance(error, OSError | ValueError) else ""
    return next((words for words in map(os.strerror, REFUSALS) if words in said), "") or (
        _refusal(error.__cause__) if error else ""
    )


def _is_news(record: logging.LogRecord) -> bool:
    """A failed save is logged with a traceback for each array before it raises."""
    return not (record.exc_info and (lack_of_room(record.exc_info[1]) or _refusal(record.exc_info[1])))


def _print_unless_late(unraisable: "sys.UnraisableHookArgs", hook: Callable[..., object] = sys.unraisablehook) -> None:
    """Orbax closes its event loop at the first array that fails. Tensorstore then reports that for each of the rest."""
    trace = unraisable.exc_traceback
    if not (trace and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"):
        hook(unraisable)


sys.unraisablehook = _print_unless_late
for _logger in ("absl", "asyncio"):
    logging.getLogger(_logger).addFilter(_is_news)
# A failed save drops the writes that it had not begun.
warnings.filterwarnings("ignore", "coroutine 'async_serialize_from_host.*' was never awaited", RuntimeWarning)


@contextlib.contextmanager
def _outlasting_writers() -> Iterator[None]:
    """Orbax raises at the first part that fails. The others write on, and crash if the process exits under them."""
    try:
        yield
    except Exception:
        for thread in threading.enumerate():
            if type(thread).__module__.startswith("orbax."):
                threading.Thread.join(thread, _WRITER_SECONDS)  # Its own `join` would raise the failure again.
        raise


class _Retention:
    """Orbax asks this at each save, and deletes the others once the new checkpoint is complete."""

    def __init__(self, settings: CheckpointSettings) -> None:
        self._settings = settings
        self.protected: Collection[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        steps, every = [checkpoint.step for checkpoint in checkpoints], self._settings.keep_every
        kept = {*sorted(steps)[-self._settings.keep :], *self.protected}
        return [step in kept or bool(every and step % every == 0) for step in steps]


class Checkpoints:
    """Orbax renames a checkpoint into place when it is complete, so a torn one is never seen."""

    def __init__(self, folder: Path, settings: CheckpointSettings | None = None) -> None:
        """Without `settings` it only reads, and is safe beside a live run."""
        self._folder, self._retention = folder, _Retention(settings or CheckpointSettings())
        options = ocp.CheckpointManagerOptions(create=False)
        if settings:
            options = ocp.CheckpointManagerOptions(preservation_policy=self._retention, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(
        self, step: int, states: Mapping[str, TrainState], scheduler_state: Any, protected: Collection[int] = ()
    ) -> None:
        """Returns once the arrays are on the host, so the next update may consume `states`.

        The `protected` steps are kept besides those that the settings keep.
        """
        self._retention.protected = protected
        self._save(step, _items(states), scheduler_state)

    def save_weights(self, step: int, weights: Mapping[str, Any]) -> None:
        self._save(step, {"params": weights}, None)

    def restore(self, step: int, like: Mapping[str, TrainState]) -> tuple[dict[str, TrainState], Any]:
        """The states, sharded as `like` is whatever mesh saved it, and the scheduler's state."""
        restored = self._restore(step, _items(like))
        states = {
            role: from_named(
                {part: restored[_PREFIX[role] + part] for part in state._fields}, state.params.architecture
            )
            for role, state in like.items()
        }
        return states, restored["progress"]["scheduler"]

    def restore_weights(self, step: int, like: TrainState) -> dict[str, Any]:
        return self._restore(step, {"params": like.params.named_weights()})["params"]

    def close(self) -> None:
        """Waits for the save in progress."""
        with self._saving():
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """A save that fails in the background raises at the next call."""
        try:
            with explaining_a_full_disk(self._folder), _outlasting_writers():
                yield
        except (OSError, ValueError) as error:
            if is_url(self._folder) or not (reason := _refusal(error)):
                raise
            raise UserError(f"Cannot write to {self._folder}: {reason}. What was stored before is whole.") from error
        except DiskFullError:
            for torn in self._folder.glob("*.orbax-checkpoint-tmp*"):  # It holds the room that a resume needs.
                shutil.rmtree(torn, ignore_errors=True)
            raise

    def _save(self, step: int, trees: Mapping[str, Any], scheduler_state: Any) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        progress = stamped("checkpoint", {"step": step, "scheduler": scheduler_state})
        with self._saving():
            self._manager.save(step, args=ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items), force=True)

    def _restore(self, step: int, trees: dict[str, Any]) -> dict[str, Any]:
        items = {name: ocp.args.StandardRestore(tree) for name, tree in trees.items()}
        with _explaining_damage(self._folder / str(step)):
            progress = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))["progress"]
            check_version("checkpoint", progress, str(self._folder / str(step)))
            restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        return {"progress": progress} | {name: restored[name] for name in trees}


@contextlib.contextmanager
def _explaining_damage(checkpoint: Path) -> Iterator[None]:
    """It is never removed here: going back a checkpoint drops the logs since, which is the user's to decide."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # In a bucket a checkpoint is whole or absent, and what fails is the network.
        if is_url(checkpoint) or isinstance(error, UserError) or isinstance(cause, _NO_DAMAGE):
            raise
        raise UserError(
            f"The checkpoint {checkpoint} cannot be read: {type(cause).__name__}: {str(cause)[:300]}\n"
            "If it is damaged, as by a power cut or half a copy, move it out of its folder and run this again. "
            "The one before it is then the last."
        ) from error


def _items(states: Mapping[str, TrainState]) -> dict[str, Any]:
    return {_PREFIX[role] + part: tree for role, state in states.items() for part, tree in to_named(state).items()}
