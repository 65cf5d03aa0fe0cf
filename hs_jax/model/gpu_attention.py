"""Tree attention on NVIDIA GPUs: cuDNN's fused kernel where it applies, and the blocked path elsewhere.

cuDNN takes the tree as a dense bias, shared by all heads. It skips the blocks above the diagonal, but not those that
only the tree hides.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hs_jax.model.blocked_attention import blocked_attention

# The bias takes 2 bytes a cell, or 2 GiB at this size. JAX 0.10 allocates as much again for its unused gradient.
MAX_FUSED_TOKENS = 32_768
_MAX_FUSED_HEAD_WIDTH = 128  # cuDNN's limit before Hopper.


def gpu_attention(
    q: Float[Array, "tokens heads head_width"],
    k: Float[Array, "tokens kv_heads head_width"],
    v: Float[Array, "tokens kv_heads head_width"],
    subtree_end: Int[Array, "tokens"],
) -> Float[Array, "tokens heads head_width"]:
    if suits_cudnn(q):
        return masked_attention(q, k, v, subtree_end, implementation="cudnn")
    return blocked_attention(q, k, v, subtree_end)


def suits_cudnn(q: Float[Array, "tokens heads head_width"]) -> bool:
    tokens, _, width = q.shape
    return q.dtype == jnp.bfloat16 and tokens <= MAX_FUSED_TOKENS and width <= _MAX_FUSED_HEAD_WIDTH and width % 8 == 0


def masked_attention(
    q: Float[Array, "tokens heads head_width"],
    k: Float[Array, "tokens kv_heads head_width"],
    v: Float[Array, "tokens kv_heads head_width"],
    subtree_end: Int[Array, "tokens"],
    *,
    implementation: Literal["cudnn", "xla"],
) -> Float[Array, "tokens heads head_width"]:
    """The k <= q half of the rule goes in as `is_causal`, which lets cuDNN skip half of the work."""
    in_subtree = jnp.arange(len(q))[:, None] < subtree_end[None, :]
    keys, values = k.astype(q.dtype), v.astype(q.dtype)
    return jax.nn.dot_product_attention(q, keys, values, mask=in_subtree, is_causal=True, implementation=implementation)
