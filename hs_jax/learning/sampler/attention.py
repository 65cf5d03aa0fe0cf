"""Attention over the paged KV cache: a step writes its keys and values, and a reader attends to what is there."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Shaped

from hs_jax.learning.model.layer import Heads
from hs_jax.learning.model.sharding import sharding_for

Pages = Shaped[Array, "pages kv_heads page_tokens head_width"]  # Of `stored_dtype`.
# The heads that share a key head lie beside each other: query i is of the row's token i // group.
Queries = Float[Array, "rows kv_heads span*group head_width"]


class Cache(NamedTuple):
    """Of one layer."""

    keys: Pages
    values: Pages


def cache_axes(count: int) -> tuple[str | None, ...]:
    """Of pages, and of a recurrent layer's slots too."""
    return (None, "heads", *[None] * (count - 2))


def stored_dtype(dtype: jnp.dtype, platform: str) -> jnp.dtype:
    """A CPU keeps the bits of bfloat16 as integers. Else it would convert all pages to float32 to write to one."""
    return jnp.dtype("uint16") if platform == "cpu" and dtype == jnp.bfloat16 else dtype


class Rows(NamedTuple):
    """Each is a run of tokens of one sequence. The rows of padding come last."""

    page_table: Int[Array, "rows table"]
    positions: Int[Array, "rows span"]  # -1 for padding.


class Reader(Protocol):
    def plan(self, rows: Rows) -> Any:
        """What all layers of a step have in common."""

    def read(self, plan: Any, cache: Cache, q: Queries) -> Queries:
        """Causal attention. What it gives for padding is undefined."""


class PagePlan(NamedTuple):
    """Where a step writes and what it reads. It is the same for all layers."""

    page: Int[Array, "tokens"]
    slot: Int[Array, "tokens"]  # Past the page's end for padding, which is then not written.
    members: Sequence[Int[Array, "rows span"]]  # For each kind of row, the index of its tokens in the step.
    reads: Sequence[Any]  # For each kind of row, the reader's plan.


def attend(
    reader: Reader, mesh: Mesh, plan: PagePlan, cache: Cache, q: Heads, k: Heads, v: Heads
) -> tuple[Heads, Cache]:
    """All tokens are written before any is read, so one may attend to another of the same step."""

    def on_one_device(plan: PagePlan, cache: Cache, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Cache]:
        _, tokens, kv_heads, width = k.shape
        # With an index for each leading axis, or XLA would transpose the whole cache.
        place = (plan.page[:, None], jnp.arange(kv_heads), plan.slot[:, None])
        pairs = zip(cache, (k[0], v[0]), strict=True)
        cache = Cache(*(old.at[place].set(new.view(old.dtype), mode="drop") for old, new in pairs))
        grouped = q.reshape(tokens, kv_heads, -1, width)
        out = jnp.zeros_like(grouped)
        for members, reads in zip(plan.members, plan.reads, strict=True):
            queries = grouped.at[members].get(mode="clip").swapaxes(1, 2)
            attended = reader.read(reads, cache, queries.reshape(len(members), kv_heads, -1, width))
            out = out.at[members].set(attended.reshape(queries.shape).swapaxes(1, 2), mode="drop")
        return out.reshape(q.shape), cache

    heads = sharding_for(mesh, (None, None, "heads", None), k.shape).spec
    pages = sharding_for(mesh, cache_axes(4), cache.keys.shape).spec
    specs = (jax.P(), pages, heads, heads, heads)
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=(heads, pages), check_vma=False)(
        plan, cache, q, k, v
    )
