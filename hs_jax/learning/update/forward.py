"""The forward pass over tree rows: the policy's log-probabilities of the targets, or the critic's values."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Shaped

from hs_jax.core.trajectory.routes import UNROUTED
from hs_jax.learning.kernels.choice import PORTABLE, Kernels
from hs_jax.learning.kernels.tree_attention import tree_attention
from hs_jax.learning.kernels.tree_recurrence import tree_recurrence
from hs_jax.learning.model.decoder import Decoder, Routes, rounded_table
from hs_jax.learning.model.delta_rule import Signals
from hs_jax.learning.model.layer import Heads, Hidden, Surroundings
from hs_jax.learning.model.matmul import einsum
from hs_jax.learning.model.ops import policy_logits, rope_table
from hs_jax.learning.model.remat import activation_bytes
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.update.rows import Rows, Targets
from hs_jax.learning.update.scoring import Chunk, score_targets

Values = Float[Array, "rows targets"]
# In targets. Each chunk reads and writes the head's whole gradient, which only a longer one hides on an accelerator.
_CPU_CHUNK, ACCELERATOR_CHUNK = 256, 2048
LOGIT_BYTES = 6  # A logit in float32, and its gradient in bfloat16.


@dataclass(frozen=True)
class Policy:
    """All but the weights that decides how the policy is computed."""

    mesh: Mesh
    dtype: jnp.dtype
    remat: str
    temperature: float
    valid_ids: int
    kernels: Kernels = PORTABLE
    spare_bytes: int = 0  # On each device. Where matmuls' results fit in them, `remat="layers"` keeps those too.
    deterministic: bool = False


class Scores(NamedTuple):
    logprob: Float[Array, "rows targets"]  # 0 for padding, as is the entropy.
    entropy: Float[Array, "rows targets"]
    rerouted: Int[Array, "2"] | None = None  # The replayed routes that the router would not choose, and all of them.


def score_rows(decoder: Decoder, rows: Rows, policy: Policy) -> Scores:
    replayed = None if rows.routes is None else jnp.moveaxis(jnp.asarray(rows.routes, jnp.int32), 2, 0)
    hidden, own = _hidden_states(decoder, rows, policy, replayed)
    scores = chunked_scores(hidden, decoder.head, rows.targets, policy)
    return scores if replayed is None or own is None else scores._replace(rerouted=_rerouted(replayed, own))


def value_rows(critic: Decoder, rows: Rows, policy: Policy) -> Values:
    """A target's value is read where it was sampled, so it cannot depend on the target."""
    hidden, _ = _hidden_states(critic, rows, policy, None)  # Its routers are its own.
    values = einsum("rtd,od->rt", hidden.astype(jnp.float32), critic.named_weights()["value_head"])
    return jnp.take_along_axis(values, jnp.asarray(rows.targets.source), axis=1)


def chunked_scores(hidden: Hidden, head: Float[Array, "vocabulary width"], targets: Targets, policy: Policy) -> Scores:
    """Each device takes its share of the targets and the whole head, so the head's gradient is exchanged once."""
    longest_chunk = _CPU_CHUNK if policy.mesh.devices.flat[0].platform == "cpu" else ACCELERATOR_CHUNK
    dtype = hidden.dtype

    def logits_of(states: Array, head: Array) -> Array:
        return policy_logits(states.astype(dtype), head, policy.temperature, policy.valid_ids)

    def on_one_device(
        hidden: Hidden, rounded: Array, master: Array, source: Array, token: Array, real: Array
    ) -> Scores:
        # Widened before the gather, whose gradient sums over all the targets that share a source.
        states = jnp.take_along_axis(hidden.astype(jnp.float32), source[..., None], axis=1)
        own = Chunk(states.reshape(token.size, -1), token.ravel(), real.ravel())
        logprob, entropy = score_targets(logits_of, own, rounded, master, longest_chunk)
        return Scores(logprob.reshape(token.shape), entropy.reshape(token.shape))

    shared_out = sharding_for(policy.mesh, ("rows", "targets"), targets.token.shape)
    shared = shared_out.spec
    specs = (jax.P(shared[0]), jax.P(), jax.P(), shared, shared, shared)
    # Real targets come first in a row. Dealt out in turn, they keep all its devices equally busy.
    rows, length = targets.token.shape
    hands = length // shared_out.shard_shape((rows, length))[1]
    dealt = (_regroup(jnp.asarray(x), length // hands) for x in (targets.source, targets.token, targets.weight > 0))
    on_each = jax.shard_map(on_one_device, mesh=policy.mesh, in_specs=specs, out_specs=shared, check_vma=False)
    scores = on_each(hidden, rounded_table(head, policy.mesh, dtype), head, *dealt)
    return jax.tree.map(lambda x: _regroup(x, hands), scores)


def _regroup(x: Shaped[Array, "rows targets"], parts: int) -> Shaped[Array, "rows targets"]:
    """Cuts each row into equal parts, and takes the first entry of each, then the second, and so on."""
    return x.reshape(len(x), parts, -1).mT.reshape(x.shape)


def _hidden_states(
    decoder: Decoder, rows: Rows, policy: Policy, replayed: Routes | None
) -> tuple[Hidden, Routes | None]:
    a, mesh, kernels = decoder.architecture, policy.mesh, policy.kernels

    def attend(q: Heads, k: Heads, v: Heads) -> tuple[Heads, None]:
        return tree_attention(q, k, v, jnp.asarray(rows.subtree_end), mesh, kernels.attention), None

    def recur(signals: Signals, filters: Array) -> tuple[Heads, None]:
        if a.recurrence is None or rows.chunk_parent is None:
            raise ValueError("A model with recurrent layers needs rows that were packed in chunks.")
        return tree_recurrence(signals, filters, jnp.asarray(rows.chunk_parent), a.recurrence.key_width, mesh), None

    around = Surroundings(mesh, rope_table(jnp.asarray(rows.position), a), attend, recur, kernels.grouped_matmul)
    fits = sum(activation_bytes(a, mesh, rows.token.size, policy.dtype)) <= policy.spare_bytes
    remat = "keep_matmuls" if fits and policy.remat == "layers" else policy.remat
    patches = None if rows.patches is None else jnp.asarray(rows.patches)
    return decoder(jnp.asarray(rows.token), around, policy.dtype, remat, replayed, patches)


def _rerouted(replayed: Routes, own: Routes) -> Int[Array, "2"]:
    """A route is the set of a token's experts in one layer."""
    recorded = replayed[..., 0] != UNROUTED
    differs = (replayed[..., None] != own[..., None, :]).all(axis=-1).any(axis=-1)
    return jnp.stack([jnp.sum(differs & recorded), jnp.sum(recorded)])
