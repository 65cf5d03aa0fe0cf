"""`python -m tests.support.recorded_step EPISODES WORKDIR OVERRIDES`: one update on recorded episodes, on all hosts."""

import contextlib
import json
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp

import hs_jax
from hs_jax.core.config import settings_of
from hs_jax.jobs.training.hosts import lockstep
from hs_jax.jobs.training.hosts.cluster import read_cluster
from hs_jax.jobs.training.learner import Learner
from hs_jax.learning.kernels.choice import PORTABLE
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.ppo import ppo_batches
from hs_jax.workdir.writer import Workdir


def train_once(episodes, workdir, overrides):
    settings, episodes = settings_of(hs_jax.load_config("base", overrides)), list(hs_jax.read_episodes(episodes))
    with contextlib.closing(Learner()) as learner:
        learner.prepare(settings, Workdir(workdir), PORTABLE, False)
        learner.start(0)
        shape = (learner.buckets, learner.rows_per_batch)
        if settings.loss.algorithm == "ppo":
            learner.train(1, ppo_batches([episodes], learner.values, settings.loss, settings.ppo, *shape))
        else:
            learner.train(1, [grpo_batch(episodes, settings.loss, *shape, True)])
        learner.save(1, None)


def gradient_in(workdir, item="adam"):
    """After one update, Adam's first moment is a tenth of the clipped gradient."""
    with ocp.PyTreeCheckpointer() as reader:
        path = workdir / "checkpoints" / "1" / item
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(path).item_metadata.tree)
        return {name: 10 * moment for name, moment in reader.restore(path, restore_args=as_numpy)["mu"].items()}


if __name__ == "__main__":
    lockstep.join(read_cluster())
    if lockstep.is_leader():
        with lockstep.leading():
            train_once(*sys.argv[1:3], json.loads(sys.argv[3]))
    else:
        with contextlib.closing(Learner()) as follower:
            lockstep.follow(follower)
