"""Writes a checkpoint as a Hugging Face folder."""

import os
import tempfile
from pathlib import Path

import jax.numpy as jnp

from hs_jax.acting.chat.standalone import write_chat_files
from hs_jax.acting.chat.template import load_template
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.text import user_path
from hs_jax.jobs.setup.loading import load_on_host
from hs_jax.jobs.setup.models import Model
from hs_jax.learning.model.huggingface import save_model
from hs_jax.workdir.reader import StoredRun


def export(
    workdir: str | os.PathLike[str], out: str | os.PathLike[str], *, step: int | None = None, dtype: str = "float32"
) -> int:
    """Exports a kept step, by default the last, and returns its number.

    float32 is the default because bfloat16 rounds away most of a short run at a small learning rate.
    """
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"Cannot export as {dtype!r}. Choose float32 or bfloat16.")
    if is_url(out):
        raise UserError(f"Cannot export to {out}. Name a local folder, and copy that.")
    run, target = StoredRun(workdir), user_path(out).resolve()
    step = run.kept_step(step)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty. Name a new folder.")
    record = run.read_record()
    image_size = record.config["model"].get("image_size", 0)
    template = load_template(run.model, record.config["model"]["thinking"], not record.used_hermes, image_size)
    weights = load_on_host(Model(str(workdir), run.model, run, step)).named_weights()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as partial:
            save_model(weights, run.model, Path(partial, "model"), jnp.dtype(dtype))
            write_chat_files(template, Path(partial, "model"))
            Path(partial, "model").replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from error
    return step
