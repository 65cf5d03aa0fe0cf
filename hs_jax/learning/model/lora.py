"""LoRA (arXiv 2106.09685): a weight is W + (alpha / rank) B A, and only A and B are trained.

The sum is formed before it is used, so the trainer rounds it to the compute dtype just as the sampler must.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array

from hs_jax.learning.model.architecture import Adapters
from hs_jax.learning.model.matmul import einsum
from hs_jax.learning.model.weights import LORA_A, LORA_B


def merge_adapters(weights: Mapping[str, Array], adapters: Adapters | None) -> dict[str, Array]:
    """The plain weights of one layer or of a whole model. Those that have adapters are float32."""

    def merged(name: str) -> Array:
        if adapters is None or name + LORA_A not in weights:
            return weights[name]
        change = einsum("...or,...ri->...oi", weights[name + LORA_B], weights[name + LORA_A])
        return weights[name].astype(jnp.float32) + adapters.alpha / adapters.rank * change

    return {name: merged(name) for name in weights if not name.endswith((LORA_A, LORA_B))}
