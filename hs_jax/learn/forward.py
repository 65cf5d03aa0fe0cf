"""The forward pass over tree rows: the policy's log-probabilities of the targets, or the critic's values."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from hs_jax.learn.rows import Rows, Targets
from hs_jax.model.decoder import Decoder, Heads, Hidden
from hs_jax.model.kernels import PORTABLE, Kernels
from hs_jax.model.ops import einsum, policy_logits
from hs_jax.model.sharding import sharding_for
from hs_jax.model.tree_attention import tree_attention

Values = Float[Array, "rows targets"]


@dataclass(frozen=True)
class Policy:
    """All but the weights that decides how the policy is computed."""

    mesh: Mesh
    dtype: jnp.dtype
    remat: str
    temperature: float
    valid_ids: int
    kernels: Kernels = PORTABLE


class Scores(NamedTuple):
    """Both are 0 for padding."""

    logprob: Float[Array, "rows targets"]
    entropy: Float[Array, "rows targets"]


def score_rows(decoder: Decoder, rows: Rows, policy: Policy) -> Scores:
    return chunked_scores(_hidden_states(decoder, rows, policy), decoder.head, rows.targets, policy)


def value_rows(critic: Decoder, rows: Rows, policy: Policy) -> Values:
    """A target's value is read where it was sampled, so it cannot depend on the target."""
    hidden = _hidden_states(critic, rows, policy).astype(jnp.float32)
    values = einsum("rtd,od->rt", hidden, critic.outer["value_head"][...])
    return jnp.take_along_axis(values, jnp.asarray(rows.targets.source), axis=1)


def chunked_scores(hidden: Hidden, head: Float[Array, "vocabulary width"], targets: Targets, policy: Policy) -> Scores:
    """Logits exist for one chunk of targets at a time, also backward. Chunks of padding are skipped.

    Each device takes its share of the targets and the whole head, so the head's gradient is exchanged once.
    """
    # Each chunk reads and writes the head's whole gradient, which only a longer one hides on an accelerator.
    longest_chunk = 256 if policy.mesh.devices.flat[0].platform == "cpu" else 1024

    def on_one_device(hidden: Hidden, head: Array, source: Array, token: Array, real: Array) -> Scores:
        def score(states: Array, tokens: Int[Array, "chunk"], real: Bool[Array, "chunk"]) -> Scores:
            logits = policy_logits(states.astype(hidden.dtype), head, policy.temperature, policy.valid_ids)
            logprobs = jax.nn.log_softmax(logits)
            chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0]
            entropy = -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)
            return Scores(jnp.where(real, chosen, 0), jnp.where(real, entropy, 0))

        @jax.checkpoint
        def score_if_real(inputs: tuple[Array, ...]) -> Scores:
            zeros = jnp.zeros(chunk, jnp.float32)
            return jax.lax.cond(inputs[2].any(), score, lambda *_: Scores(zeros, zeros), *inputs)

        chunk = math.gcd(token.size, longest_chunk)
        # Widened before the gather, whose gradient sums over all the targets that share a source.
        states = jnp.take_along_axis(hidden.astype(jnp.float32), source[..., None], axis=1)
        chunks = tuple(x.reshape(-1, chunk, *x.shape[2:]) for x in (states, token, real))
        return Scores(*(x.reshape(token.shape) for x in jax.lax.map(score_if_real, chunks)))

    shared = sharding_for(policy.mesh, ("rows", "targets"), targets.token.shape).spec
    specs = (jax.P(shared[0]), jax.P(), shared, shared, shared)
    return jax.shard_map(on_one_device, mesh=policy.mesh, in_specs=specs, out_specs=shared, check_vma=False)(
        hidden, head, *map(jnp.asarray, (targets.source, targets.token, targets.weight > 0))
    )


def _hidden_states(decoder: Decoder, rows: Rows, policy: Policy) -> Hidden:
    def attend(q: Heads, k: Heads, v: Heads, layer: Array, cache: None) -> tuple[Heads, None]:
        return tree_attention(q, k, v, jnp.asarray(rows.subtree_end), policy.mesh, policy.kernels.attention), None

    hidden, _ = decoder(
        jnp.asarray(rows.token),
        jnp.asarray(rows.position),
        attend,
        mesh=policy.mesh,
        dtype=policy.dtype,
        remat=policy.remat,
        grouped_matmul=policy.kernels.grouped_matmul,
    )
    return hidden
