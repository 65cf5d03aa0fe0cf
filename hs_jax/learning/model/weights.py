"""A model's weights: their names here and in Hugging Face files, their shapes, and what each axis means."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from hs_jax.learning.model.architecture import Adapters, Architecture, Recurrence
from hs_jax.learning.model.sharding import sharding_for

LORA_A, LORA_B = "_lora_a", "_lora_b"
RECURRENT, SHARED = "recurrent_", "shared_"  # Begin the names of a recurrent layer's weights, and a shared expert's.
# For `lora.targets`. In a layer with attention, it is q_proj that holds the output's gate.
_COUNTS_AS = {"in_proj_qkv": {"q_proj", "k_proj", "v_proj"}, "in_proj_z": {"q_proj"}, "out_proj": {"o_proj"}}

T = TypeVar("T")


class Weight(NamedTuple):
    hugging_face_name: str  # With a {} for each stacked axis. Empty for a weight that no model file holds.
    axes: tuple[str | None, ...]
    shape: tuple[int, ...]
    layers: tuple[int, ...] = ()  # The numbers of those that it is a stack of.

    @property
    def stacked(self) -> int:
        """How many leading axes run over separate tensors of a file: the layers, and then the experts."""
        return sum(axis in ("layers", "experts") for axis in self.axes)

    def abstract(self, mesh: Mesh | AbstractMesh, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, dtype, sharding=sharding_for(mesh, self.axes, self.shape))


def weight_table(a: Architecture) -> dict[str, Weight]:
    """Those of each kind of layer are stacked along a first axis, for the scan."""
    table = _stacks(a, _attention_weights(a), a.attention_layers)
    if a.recurrence:
        recurrent = _stacks(a, _recurrent_weights(a.recurrence, a.width), a.recurrent_layers)
        table |= {RECURRENT + name: weight for name, weight in recurrent.items()}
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


def layer_weights(weights: Mapping[str, T], a: Architecture, *, recurrent: bool) -> dict[str, T]:
    """The stacks of one kind of layer, under the names that a layer knows them by."""
    names = (name for name, w in weight_table(a).items() if w.stacked and name.startswith(RECURRENT) == recurrent)
    return {name.removeprefix(RECURRENT): weights[name] for name in names}


def _stacks(a: Architecture, weights: Mapping[str, Weight], layers: Sequence[int]) -> dict[str, Weight]:
    table = {
        name: Weight(f"model.layers.{{}}.{path}", ("layers", *axes), (len(layers), *shape), tuple(layers))
        for name, (path, axes, shape, _) in {**weights, **_mlp_weights(a)}.items()
    }
    return table | (_adapter_weights(table, a.adapters) if a.adapters else {})


def _attention_weights(a: Architecture) -> dict[str, Weight]:
    q, kv = a.heads * a.head_width, a.kv_heads * a.head_width
    weights = {
        "attention_norm": Weight("input_layernorm.weight", (None,), (a.width,)),
        "query": Weight("self_attn.q_proj.weight", ("heads", "width"), (q * (1 + a.gated_attention), a.width)),
        "key": Weight("self_attn.k_proj.weight", ("heads", "width"), (kv, a.width)),
        "value": Weight("self_attn.v_proj.weight", ("heads", "width"), (kv, a.width)),
        "output": Weight("self_attn.o_proj.weight", ("width", "heads"), (a.width, q)),
    }
    if a.qk_norm:
        weights["query_norm"] = Weight("self_attn.q_norm.weight", (None,), (a.head_width,))
        weights["key_norm"] = Weight("self_attn.k_norm.weight", (None,), (a.head_width,))
    if a.qkv_bias:
        for name, size in (("query", q), ("key", kv), ("value", kv)):
            weights[f"{name}_bias"] = Weight(f"self_attn.{name[0]}_proj.bias", ("heads",), (size,))
    return weights


def _recurrent_weights(r: Recurrence, width: int) -> dict[str, Weight]:
    channels, values = r.key_heads * r.channels, r.value_heads * r.value_width
    return {
        "attention_norm": Weight("input_layernorm.weight", (None,), (width,)),
        "qkv": Weight("linear_attn.in_proj_qkv.weight", ("heads", "width"), (channels, width)),
        "filters": Weight("linear_attn.conv1d.weight", (None, None, None), (channels, 1, r.taps)),
        "beta": Weight("linear_attn.in_proj_b.weight", (None, None), (r.value_heads, width)),
        "step": Weight("linear_attn.in_proj_a.weight", (None, None), (r.value_heads, width)),
        "step_bias": Weight("linear_attn.dt_bias", (None,), (r.value_heads,)),
        "log_rate": Weight("linear_attn.A_log", (None,), (r.value_heads,)),
        "output_norm": Weight("linear_attn.norm.weight", (None,), (r.value_width,)),
        "output_gate": Weight("linear_attn.in_proj_z.weight", ("heads", "width"), (values, width)),
        "output": Weight("linear_attn.out_proj.weight", ("width", "heads"), (width, values)),
    }


def _mlp_weights(a: Architecture) -> dict[str, Weight]:
    weights = {"mlp_norm": Weight("post_attention_layernorm.weight", (None,), (a.width,))}
    if not a.experts:
        return weights | _dense_weights("mlp", a.mlp_width, a.width)
    count = a.experts.count
    inward = ("experts", "mlp", "expert_width"), (count, a.mlp_width, a.width)
    outward = ("experts", "expert_width", "mlp"), (count, a.width, a.mlp_width)
    weights |= {
        "router": Weight("mlp.gate.weight", (None, None), (count, a.width)),
        "gate": Weight("mlp.experts.{}.gate_proj.weight", *inward),
        "up": Weight("mlp.experts.{}.up_proj.weight", *inward),
        "down": Weight("mlp.experts.{}.down_proj.weight", *outward),
    }
    if a.experts.shared_width:
        shared = _dense_weights("mlp.shared_expert", a.experts.shared_width, a.width)
        weights |= {SHARED + name: weight for name, weight in shared.items()}
        weights["shared_router"] = Weight("mlp.shared_expert_gate.weight", (None, None), (1, a.width))
    return weights


def _dense_weights(path: str, inner: int, width: int) -> dict[str, Weight]:
    return {
        "gate": Weight(f"{path}.gate_proj.weight", ("mlp", "width"), (inner, width)),
        "up": Weight(f"{path}.up_proj.weight", ("mlp", "width"), (inner, width)),
        "down": Weight(f"{path}.down_proj.weight", ("width", "mlp"), (width, inner)),
    }


def _adapter_weights(table: Mapping[str, Weight], lora: Adapters) -> dict[str, Weight]:
    adapters = {}
    for name, (path, axes, shape, layers) in table.items():
        *_, module, kind = path.split(".")
        if kind == "weight" and not _COUNTS_AS.get(module, {module}).isdisjoint(lora.targets):
            a_shape, b_shape = (*shape[:-2], lora.rank, shape[-1]), (*shape[:-1], lora.rank)
            adapters[name + LORA_A] = Weight("", (*axes[:-2], None, axes[-1]), a_shape, layers)
            adapters[name + LORA_B] = Weight("", (*axes[:-1], None), b_shape, layers)
    return adapters
