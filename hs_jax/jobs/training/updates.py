"""From a run's settings to its jitted updates. Training runs them, and `hs-jax plan` only compiles them."""

import dataclasses
import functools

from jax.sharding import Mesh

from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import Settings
from hs_jax.jobs.training.memory import spare_bytes
from hs_jax.learning.kernels.choice import Kernels
from hs_jax.learning.model.architecture import Architecture, with_lora
from hs_jax.learning.model.decoder import compute_dtype
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.objective import policy_objective, sft_objective, value_objective
from hs_jax.learning.update.programs import Update, make_update
from hs_jax.learning.update.sketch import choose_coordinates


def make_updates(
    settings: Settings,
    architecture: Architecture,
    mesh: Mesh,
    kernels: Kernels,
    valid_ids: int,
    supervised: bool,
    free_bytes: int = 0,
) -> dict[str, Update]:
    """The policy's, and for PPO the critic's. `free_bytes` is what each device has before the run holds anything."""
    architecture = with_lora(architecture, settings.lora)
    dtype = compute_dtype(settings.model.dtype, mesh.devices.flat[0].platform)
    temperature = 1.0 if supervised else settings.rollout.temperature
    spare = spare_bytes(free_bytes, settings, architecture, mesh, dtype)
    remat, deterministic = settings.model.remat, settings.engine.deterministic
    policy = Policy(mesh, dtype, remat, temperature, valid_ids, kernels, spare, deterministic)
    objective = sft_objective if supervised else functools.partial(policy_objective, settings=settings.loss)
    bandit, sketched = settings.bandit, None
    if settings.schedule.kind == "bandit" and not supervised:
        seed = derive_seed(settings.seed, "sketch")
        sketched = choose_coordinates(architecture, bandit.sketch_layers, bandit.sketch_size, seed)
    updates = {"policy": make_update(architecture, policy, objective, settings.optimizer, sketched)}
    if settings.loss.algorithm == "ppo" and not supervised:
        updates["critic"] = make_update(
            dataclasses.replace(architecture, critic=True),
            policy,
            functools.partial(value_objective, clip=settings.ppo.value_clip),
            dataclasses.replace(settings.optimizer, learning_rate=settings.ppo.critic_learning_rate),
        )
    return updates
