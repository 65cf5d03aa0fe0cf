"""The parts of the learning side that stay the same from step to step."""

import functools

import jax

from hs_jax.experiment.loading import architecture_of, load_weights
from hs_jax.experiment.preflight import Arena
from hs_jax.learn.logprobs import Policy
from hs_jax.learn.objective import Objective, grpo_objective, sft_objective
from hs_jax.learn.packing import bucket_sizes
from hs_jax.learn.update import make_update
from hs_jax.model.decoder import compute_dtype
from hs_jax.model.sharding import make_mesh, rows_per_batch
from hs_jax.training.plan import Plan


class Learner:
    def __init__(self, plan: Plan) -> None:
        settings = plan.settings
        self.architecture = architecture_of(plan.model)
        self.mesh = make_mesh(settings.mesh, self.architecture, jax.devices())
        self.buckets = bucket_sizes(settings.train.row_tokens or plan.longest_sequence)
        self.rows_per_batch = rows_per_batch(self.mesh)

        objective: Objective
        if isinstance(plan.source, Arena):
            objective = functools.partial(grpo_objective, settings=settings.loss)
            temperature = settings.rollout.temperature
        else:
            objective, temperature = sft_objective, 1.0
        dtype = compute_dtype(settings.model.dtype)
        policy = Policy(self.mesh, dtype, settings.model.remat, temperature, plan.template.vocabulary_size)
        self.update = make_update(self.architecture, policy, objective, settings.optimizer)
        self.reference = load_weights(plan.model, self.mesh, dtype) if settings.loss.kl else None
