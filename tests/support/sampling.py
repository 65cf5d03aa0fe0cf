"""The embedded engine on a tiny model, and what the trainer makes of its samples."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np

from hs_jax.core.protocols import SampleRequest
from hs_jax.core.settings import EngineSettings, LossSettings, OptimizerSettings
from hs_jax.core.trajectory.messages import Message, Reply
from hs_jax.core.trajectory.tree import Call, Tokens, token_ids
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.huggingface import load_decoder
from hs_jax.learning.sampler.engine import JaxEngine
from hs_jax.learning.update.batch import grpo_batch
from hs_jax.learning.update.forward import Policy
from hs_jax.learning.update.objective import policy_objective
from hs_jax.learning.update.programs import make_update
from hs_jax.learning.update.rows import row_form
from hs_jax.learning.update.step import idle_step
from tests.support.episodes import token_episode
from tests.support.models import VALID_IDS, mesh_for

FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")


@contextlib.contextmanager
def running(folder, weights=None, tensor=1, max_batch=4, dtype=FLOAT32, compile_ahead=False, routes=False, **settings):
    architecture, options = read_architecture(folder), EngineSettings(max_batch=max_batch, **settings)
    engine = JaxEngine(
        architecture,
        options,
        dtype=dtype,
        valid_ids=VALID_IDS,
        max_tokens=512,
        tensor=tensor,
        compile_ahead=compile_ahead,
        routes=routes,
    )
    with contextlib.closing(engine):
        engine.publish(weights or load_decoder(folder, mesh_for(folder)), 0)
        yield engine


def request(prompt, new=12, seed=0, temperature=1.0, stop=()):
    return SampleRequest(tuple(map(int, prompt)), new, frozenset(stop), temperature, seed)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(VALID_IDS, size=length).tolist()


async def converse(engine, prompt, seed, turns):
    """An episode. Each turn is the length of a reply, and of the observation after it."""
    calls, context = [], prompt
    for number, (new, observed) in enumerate(turns):
        parent = number - 1 if number else None
        before = token_ids(calls, parent)
        asked = SampleRequest((*before, *context), new, frozenset(), 1.0, seed, routes_from=max(len(before) - 1, 0))
        sample = await engine.generate(asked)
        tokens = Tokens(tuple(context), sample.ids, sample.logprobs, 0, sample.routes)
        calls.append(Call(parent, "main", (), Reply(Message("assistant", "")), tokens=tokens))
        context = prompt_of(observed, [seed, number])
    return token_episode(calls, float(seed))


def measured(folder, episodes, dtype=FLOAT32, replays=False):
    """The trainer's metrics over all the episodes' sampled tokens."""
    a, mesh, loss = read_architecture(folder), mesh_for(folder), LossSettings()
    policy = Policy(mesh, dtype, "layers", 1.0, VALID_IDS)
    update = make_update(a, policy, functools.partial(policy_objective, settings=loss), OptimizerSettings())
    batch = grpo_batch(episodes, loss, [512 * len(episodes)], 1, False, form=row_form(a, replays))
    metrics = idle_step(update, load_decoder(folder, mesh), [batch])
    assert metrics["logprob_gap_tokens"] == sum(len(call.tokens.sampled) for e in episodes for call in e.calls)
    return metrics
