"""A model's weights: their names here and in Hugging Face files, their shapes, and what each axis means."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from hs_jax.learning.model.architecture import Architecture
from hs_jax.learning.model.sharding import sharding_for

LORA_A, LORA_B = "_lora_a", "_lora_b"


class Weight(NamedTuple):
    hugging_face_name: str  # With a {} for each stacked axis. Empty for a weight that no model file holds.
    axes: tuple[str | None, ...]
    shape: tuple[int, ...]

    @property
    def stacked(self) -> int:
        """How many leading axes run over separate tensors of a file: the layers, and then the experts."""
        return sum(axis in ("layers", "experts") for axis in self.axes)

    def abstract(self, mesh: Mesh | AbstractMesh, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, dtype, sharding=sharding_for(mesh, self.axes, self.shape))


def weight_table(a: Architecture) -> dict[str, Weight]:
    """Those of the layers are stacked along a first axis, for the scan."""
    table = {
        name: Weight(f"model.layers.{{}}.{path}.weight", ("layers", *axes), (a.layers, *shape))
        for name, (path, axes, shape) in (_attention_weights(a) | _mlp_weights(a)).items()
    }
    if a.adapters:
        table |= _adapter_weights(table, a.adapters.targets, a.adapters.rank)
    table["embedding"] = Weight("model.embed_tokens.weight", ("vocabulary", "width"), (a.vocabulary, a.width))
    table["final_norm"] = Weight("model.norm.weight", (None,), (a.width,))
    if a.critic:
        table["value_head"] = Weight("", (None, None), (1, a.width))
    elif not a.tied:
        table["head"] = table["embedding"]._replace(hugging_face_name="lm_head.weight")
    return table


def head_name(a: Architecture) -> str:
    return "embedding" if a.tied else "head"


def trained_names(a: Architecture) -> list[str]:
    """With adapters, whatever came from the model's files is frozen."""
    return [name for name, weight in weight_table(a).items() if not (a.adapters and weight.hugging_face_name)]


def _attention_weights(a: Architecture) -> dict[str, Weight]:
    q, kv = a.heads * a.head_width, a.kv_heads * a.head_width
    weights = {
        "attention_norm": Weight("input_layernorm", (None,), (a.width,)),
        "query": Weight("self_attn.q_proj", ("heads", "width"), (q, a.width)),
        "key": Weight("self_attn.k_proj", ("heads", "width"), (kv, a.width)),
        "value": Weight("self_attn.v_proj", ("heads", "width"), (kv, a.width)),
        "output": Weight("self_attn.o_proj", ("width", "heads"), (a.width, q)),
    }
    if a.qk_norm:
        weights["query_norm"] = Weight("self_attn.q_norm", (None,), (a.head_width,))
        weights["key_norm"] = Weight("self_attn.k_norm", (None,), (a.head_width,))
    return weights


def _mlp_weights(a: Architecture) -> dict[str, Weight]:
    weights = {"mlp_norm": Weight("post_attention_layernorm", (None,), (a.width,))}
    if not a.experts:
        return weights | {
            "gate": Weight("mlp.gate_proj", ("mlp", "width"), (a.mlp_width, a.width)),
            "up": Weight("mlp.up_proj", ("mlp", "width"), (a.mlp_width, a.width)),
            "down": Weight("mlp.down_proj", ("width", "mlp"), (a.width, a.mlp_width)),
        }
    count = a.experts.count
    return weights | {
        "router": Weight("mlp.gate", (None, None), (count, a.width)),
        "gate": Weight("mlp.experts.{}.gate_proj", ("experts", "mlp", "expert_width"), (count, a.mlp_width, a.width)),
        "up": Weight("mlp.experts.{}.up_proj", ("experts", "mlp", "expert_width"), (count, a.mlp_width, a.width)),
        "down": Weight("mlp.experts.{}.down_proj", ("experts", "expert_width", "mlp"), (count, a.width, a.mlp_width)),
    }


def _adapter_weights(table: Mapping[str, Weight], targets: tuple[str, ...], rank: int) -> dict[str, Weight]:
    adapters = {}
    for name, (path, axes, shape) in table.items():
        if path.split(".")[-2] in targets:
            adapters[name + LORA_A] = Weight("", (*axes[:-2], None, axes[-1]), (*shape[:-2], rank, shape[-1]))
            adapters[name + LORA_B] = Weight("", (*axes[:-1], None), (*shape[:-1], rank))
    return adapters
