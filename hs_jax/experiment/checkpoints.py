"""Asynchronous Orbax checkpoints. Each holds the weights and optimiser of each model, and the scheduler's state."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from hs_jax.learn.state import TrainState, from_named, to_named
from hs_jax.settings import CheckpointSettings
from hs_jax.trajectory.store import check_version

FORMAT_VERSION = 1
_PREFIX = {"policy": "", "critic": "critic_"}


class Checkpoints:
    """Orbax renames a checkpoint into place when it is complete, so a torn one is never seen."""

    def __init__(self, folder: Path, settings: CheckpointSettings | None = None) -> None:
        """Without `settings` it only reads, and is safe beside a live run."""
        options = ocp.CheckpointManagerOptions(create=False)
        if settings:
            options = ocp.CheckpointManagerOptions(
                max_to_keep=settings.keep, keep_period=settings.keep_every or None, cleanup_tmp_directories=True
            )
        self._folder = folder
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, states: Mapping[str, TrainState], scheduler_state: Any) -> None:
        """Returns once the arrays are on the host, so the next update may consume `states`."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(states).items()}
        progress = {"format_version": FORMAT_VERSION, "step": step, "scheduler": scheduler_state}
        self._manager.save(step, args=ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items), force=True)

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
        self._manager.close()

    def _restore(self, step: int, trees: dict[str, Any]) -> dict[str, Any]:
        progress = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))["progress"]
        check_version(progress, FORMAT_VERSION, str(self._folder / str(step)))
        items = {name: ocp.args.StandardRestore(tree) for name, tree in trees.items()}
        restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        return {"progress": progress} | {name: restored[name] for name in trees}


def _items(states: Mapping[str, TrainState]) -> dict[str, Any]:
    return {_PREFIX[role] + part: tree for role, state in states.items() for part, tree in to_named(state).items()}
