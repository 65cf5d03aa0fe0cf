"""Short training runs of the tiny model, with a reward that varies within a group."""

import json
import sys
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

import hs_jax
from hs_jax.learning.model.sharding import make_mesh

HS_JAX = [sys.executable, "-c", "import sys; from hs_jax.cli.main import main; sys.exit(main())"]


def using_devices(count):
    """Training takes every device, and the tests' process has 8 simulated ones."""
    return mock.patch(
        "hs_jax.jobs.training.learner.make_mesh", lambda mesh, shape, found: make_mesh(mesh, shape, found[:count])
    )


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
