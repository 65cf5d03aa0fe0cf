"""Short training runs of the tiny model, with a reward that varies within a group."""

import contextlib
import json
import sys
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import hs_jax
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.update.programs import make_update

HS_JAX = [sys.executable, "-c", "import sys; from hs_jax.cli.main import main; sys.exit(main())"]
# Each length of row is a program to compile. Here the shortest has 1,024 tokens, which hold a step of short prompts.
BRIEF = {"harnesses.wording": "terse", "train.row_tokens": 16 * 1024}


def using_devices(count):
    """Training takes every device, and the tests' process has 8 simulated ones."""
    return mock.patch(
        "hs_jax.jobs.training.learner.make_mesh", lambda mesh, shape, found: make_mesh(mesh, shape, found[:count])
    )


@contextlib.contextmanager
def reusing(updates):
    """Equal updates come from that dictionary. A run would trace its own again, which takes longer than its steps."""

    def made_once(architecture, policy, objective, optimizer, sketched=None):
        new = make_update(architecture, policy, objective, optimizer, sketched)
        return new if sketched else updates.setdefault((architecture, policy, repr(objective), optimizer), new)

    with (
        mock.patch("hs_jax.jobs.training.updates.make_update", made_once),
        mock.patch("hs_jax.jobs.training.trainer.free_device_bytes", lambda: 2**34),  # It is part of `policy`.
    ):
        yield


def short_run(model, suite, changes=None):
    return {
        "model.path": str(model),
        "tasks.train": str(suite),
        "tasks.grader": "reply_hash",
        "train.steps": 2,
        "train.tasks_per_step": 2,
        "rollout.group_size": 2,
        "rollout.max_turns": 2,
        "rollout.max_new_tokens": 6,
        "rollout.max_prompt_tokens": 3584,
        "rollout.max_response_tokens": 512,
        "rollout.temperature": 0.8,
        "engine.max_batch": 2,
        "optimizer.learning_rate": 1e-3,
        "checkpoint.every": 1,
    } | (changes or {})


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def weights_in(folder):
    return np.concatenate([array.ravel() for _, array in sorted(load_file(folder / "model.safetensors").items())])


def trained_weights(workdir, step=None):
    out = workdir.with_name(f"{workdir.name}-export-{step}")
    hs_jax.export(workdir, out, step=step)
    return weights_in(out)
