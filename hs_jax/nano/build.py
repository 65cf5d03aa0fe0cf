"""Rebuilds the bundled model: `python -m hs_jax.nano.build --help`."""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

from hs_jax.core.config import load_config
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import NANO
from hs_jax.core.trajectory.store import read_episodes
from hs_jax.jobs.training.export import export
from hs_jax.jobs.training.run import sft
from hs_jax.nano.blank import write_blank_model
from hs_jax.nano.demonstrate import demonstrate

_RECIPE = {
    "model.remat": "none",
    "sft.min_reward": 0.0,  # The failures are learned too.
    "sft.batch_size": 32,
    "loss.summary_weight": 1.0,
    "optimizer.learning_rate": 2e-3,
    "optimizer.warmup_steps": 50,
    "optimizer.weight_decay": 0.1,
    "train.row_tokens": 2048,
    "checkpoint.every": 250,
}


def build(workdir: Path, out: Path, demonstrations: int, steps: int) -> None:
    """Every stage resumes."""
    data, blank, run = workdir / "demonstrations", workdir / "blank", workdir / "sft"
    demonstrate(data, demonstrations)
    if not (blank / "model.safetensors").exists():
        write_blank_model(blank, itertools.islice(read_episodes(data), 0, None, 4))  # Plenty for a tokenizer.
    overrides = {"model.path": str(blank), "sft.data": str(data), "train.steps": steps, "optimizer.decay_steps": steps}
    sft(load_config("base", _RECIPE | overrides), run)
    with tempfile.TemporaryDirectory() as scratch:
        export(run, Path(scratch, "model"), dtype="bfloat16")
        shutil.copytree(Path(scratch, "model"), out, dirs_exist_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Build nano: demonstrations, a tokenizer, then SFT from random weights."
    )
    parser.add_argument("--workdir", type=Path, default=Path("runs/nano"))
    parser.add_argument("--out", type=Path, default=NANO, help="default: over the bundled model")
    parser.add_argument("--demonstrations", type=int, default=6000)
    parser.add_argument("--steps", type=int, default=1500)
    try:
        build(**vars(parser.parse_args()))
    except UserError as error:
        parser.error(str(error))
