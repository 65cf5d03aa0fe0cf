"""Copies a training run's metrics to Weights & Biases, if `wandb.project` is set."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hs_jax.core.config import flatten, values_of
from hs_jax.core.errors import UserError
from hs_jax.core.redaction import without_url_secrets
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.workdir.writer import Workdir

Track = Callable[[Mapping[str, Any]], None]


@contextlib.contextmanager
def tracking(settings: Settings, workdir: Workdir) -> Iterator[Track]:
    """Each start is a W&B run in the workdir's group, since a resume repeats steps and W&B cannot take any back."""
    if not settings.wandb.project:
        yield lambda row: None
        return
    run, failed = _start(settings, workdir), True

    def track(row: Mapping[str, Any]) -> None:
        with _only_warning():
            run.log({key: value for key, value in flatten(row, "/").items() if isinstance(value, int | float)})

    try:
        yield track
        failed = False
    finally:
        with _only_warning():
            run.finish(exit_code=int(failed))


def _start(settings: Settings, workdir: Workdir) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
    except ImportError as error:
        raise UserError('wandb.project needs the wandb package. Run pip install ".[wandb]" in the clone.') from error
    name, config = str(workdir).rpartition("/")[2], without_url_secrets(values_of(settings))
    # Only the config and the metrics leave: no terminal output, code, or probes of the machine and its accelerators.
    off = dict.fromkeys(("disable_git", "x_disable_meta", "x_disable_stats"), True)
    private = wandb.Settings(
        console="off", save_code=False, x_save_requirements=False, symlink=False, quiet=True, **off
    )
    try:
        run = wandb.init(
            project=settings.wandb.project, name=name, group=name, dir=workdir.path, config=config, settings=private
        )
    except wandb.Error as error:
        advice = "Run `wandb login`, set WANDB_MODE=offline, or leave wandb.project empty."
        raise UserError(f"Weights & Biases did not start: {error}\n{advice}") from error
    run.define_metric("*", step_metric="step")
    return run


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"Weights & Biases failed, and metrics.jsonl still has everything: {error}")
