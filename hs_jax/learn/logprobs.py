"""The policy's log-probabilities of the targets of tree rows, without a tokens x vocabulary array."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from hs_jax.learn.rows import Rows, Targets
from hs_jax.model.decoder import Decoder, Heads, Hidden
from hs_jax.model.ops import policy_logits
from hs_jax.model.sharding import constrain
from hs_jax.model.tree_attention import tree_attention

CHUNK = 256


@dataclass(frozen=True)
class Policy:
    """All but the weights that decides how the policy is computed."""

    mesh: Mesh
    dtype: jnp.dtype
    remat: str
    temperature: float
    valid_ids: int


class Scores(NamedTuple):
    """Both are 0 for padding."""

    logprob: Float[Array, "rows targets"]
    entropy: Float[Array, "rows targets"]


def score_rows(decoder: Decoder, rows: Rows, policy: Policy) -> Scores:
    def attend(q: Heads, k: Heads, v: Heads, layer: Array, cache: None) -> tuple[Heads, None]:
        return tree_attention(q, k, v, jnp.asarray(rows.subtree_end), policy.mesh), None

    tokens, positions = jnp.asarray(rows.token), jnp.asarray(rows.position)
    hidden, _ = decoder(tokens, positions, attend, mesh=policy.mesh, dtype=policy.dtype, remat=policy.remat)
    return chunked_scores(hidden, decoder.head, rows.targets, policy)


def chunked_scores(hidden: Hidden, head: Float[Array, "vocabulary width"], targets: Targets, policy: Policy) -> Scores:
    """Logits exist for one chunk of targets at a time, also backward. Chunks of padding are skipped."""
    rows, count = targets.token.shape
    chunk = math.gcd(count, CHUNK)
    # Widened before the gather, whose gradient sums over all the targets that share a source.
    sources = jnp.take_along_axis(hidden.astype(jnp.float32), targets.source[..., None], axis=1)

    def score(states: Array, tokens: Array, real: Array) -> Scores:
        logits = policy_logits(states.astype(hidden.dtype), head, policy.temperature, policy.valid_ids)
        logprobs = jax.nn.log_softmax(constrain(logits, policy.mesh, "rows", None, "vocabulary"))
        chosen = jnp.take_along_axis(logprobs, tokens[..., None], axis=-1)[..., 0]
        entropy = -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)
        return Scores(jnp.where(real, chosen, 0), jnp.where(real, entropy, 0))

    @jax.checkpoint
    def score_if_real(inputs: tuple[Array, Array, Array]) -> Scores:
        zeros = jnp.zeros((rows, chunk), jnp.float32)
        return jax.lax.cond(inputs[2].any(), score, lambda *_: Scores(zeros, zeros), *inputs)

    columns = (sources, targets.token, targets.weight > 0)
    chunks = tuple(x.reshape(rows, -1, chunk, *x.shape[2:]).swapaxes(0, 1) for x in columns)
    return Scores(*(x.swapaxes(0, 1).reshape(rows, count) for x in jax.lax.map(score_if_real, chunks)))
