"""The way into `hs-jax episodes`."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from hs_jax.core.config import load_config, settings_of
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.text import user_path
from hs_jax.core.terminal import warn
from hs_jax.jobs.setup.models import Model, locate_model, with_tool_syntax
from hs_jax.jobs.viewing.export import export_atif
from hs_jax.jobs.viewing.filters import Filters
from hs_jax.jobs.viewing.imported import view_imported
from hs_jax.jobs.viewing.stored import HELD_OUT, list_episodes, show_episode, stored_settings, whole_episodes
from hs_jax.workdir.reader import StoredRun, is_imported


def view(
    source: str,
    config: str | None,
    overrides: Mapping[str, str],
    filters: Filters,
    held_out: bool,
    show: str | None,
    atif: str | None = None,
) -> None:
    """Without a config, `source` is a workdir or ATIF. With one, it is what SFT would learn from under that config."""
    held_out = held_out or (show or "").startswith(HELD_OUT)
    if not (config or overrides) and is_imported(source):
        if held_out:
            raise UserError(f"{source} holds ATIF trajectories. --eval is for the workdir of a training run.")
        return view_imported(source, filters, show, atif)
    run = None if config or overrides else _workdir(source)
    if run and (held_out or run.read_record().command != "sft"):
        if atif is not None:
            return export_atif(whole_episodes(run, filters, held_out), atif)
        return list_episodes(run, filters, held_out) if show is None else show_episode(run, filters, held_out, show)
    if atif is not None:
        raise UserError("--atif writes episodes, not SFT's rows. Give no config, and after SFT, --eval.")
    if held_out or filters != Filters():
        raise UserError(
            "SFT's rows cannot be filtered. For a workdir's episodes give no config, and after SFT, --eval."
        )
    from hs_jax.jobs.viewing.rows import SftRows  # It imports JAX.

    if run:
        began_in = Path(run.read_record().directory)
        with contextlib.chdir(began_in if began_in.is_dir() else "."):
            rows = SftRows(stored_settings(run), Model(source, run.model, own_syntax=not run.read_record().used_hermes))
        if not rows.examples.fingerprints.items() <= run.read_record().fingerprints.items():
            warn(f"sft.data or sft.tools has changed since {run} was trained. These are today's rows.")
    else:
        settings = settings_of(load_config(config or "base", {**overrides, **({"sft.data": source} if source else {})}))
        rows = SftRows(settings, with_tool_syntax(locate_model(settings.model), settings.model))
    return rows.list_all() if show is None else rows.show(show)


def _workdir(source: str) -> StoredRun:
    if not source or (not is_url(source) and user_path(source).is_file()):
        raise UserError(
            f"{source} is no ATIF trajectory. " * bool(source)
            + "Name a workdir or ATIF. To see SFT data, add the run's --config, or --config.model.path=MODEL."
        )
    return StoredRun(source, damaged={})
