"""A model's shape, read from its `config.json`. What the decoder does not implement is refused, not ignored."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.models import text_config
from hs_jax.core.files.text import read_json
from hs_jax.core.settings import LoraSettings, split_list
from hs_jax.learning.model.families import FAMILIES, Family

_FULL, _LINEAR = "full_attention", "linear_attention"
_FIXED: dict[str, Any] = {
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "attention_chunk_size": None,
    "per_layer_config": {},
    "configuration_files": None,
}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    renormalise: bool  # Whether the weights of a token's experts are scaled to sum to 1.
    shared_width: int = 0  # Of one more expert, which every token passes through.


@dataclass(frozen=True)
class Recurrence:
    """Gated delta net layers. Of every `period` layers, only the last has attention."""

    period: int
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int  # Of the convolution: a token, and those just before it.

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of one key head: its query, its key and its values."""
        return 2 * self.key_width + self.group * self.value_width


@dataclass(frozen=True)
class Adapters:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # Such as q_proj.


@dataclass(frozen=True)
class Architecture:
    vocabulary: int  # Rows of the embedding, which may be more than the tokenizer has ids.
    width: int
    mlp_width: int  # Of one expert, where there are experts.
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    norm_epsilon: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qk_norm: bool
    tied: bool
    experts: Experts | None = None
    qkv_bias: bool = False
    gated_attention: bool = False
    norm_offset: int = 0  # A norm scales by this plus its weight.
    rotated_share: float = 1  # Of each head.
    unrotated_layers: tuple[int, ...] = ()
    recurrence: Recurrence | None = None
    rope_sections: tuple[int, ...] = ()  # How many angles turn with the time, the row and the column in an image.
    nested: str = ""  # As the family's.
    # These two come from a run's config, not from the model's.
    adapters: Adapters | None = None
    critic: bool = False  # It ends in a value head, not in logits.

    @property
    def attention_layers(self) -> range:
        period = self.recurrence.period if self.recurrence else 1
        return range(period - 1, self.layers, period)

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if layer not in self.attention_layers]


_FIELDS = TypeAdapter(Architecture)


def with_lora(architecture: Architecture, lora: LoraSettings) -> Architecture:
    adapters = Adapters(lora.rank, lora.alpha, tuple(split_list(lora.targets))) if lora.rank else None
    return replace(architecture, adapters=adapters)


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    outer = read_json(path)
    if not (family := FAMILIES.get(str(kind := outer.get("model_type")))):
        raise UserError(
            f"{path}: model_type {kind} is not supported, only {', '.join(FAMILIES)}. To evaluate this model, serve it "
            "yourself and use --endpoint."
        )
    config = {**family.defaults, **text_config(outer)}
    try:
        _refuse_other_layers(config, family, path)
        heads = config["num_attention_heads"]
        theta, scaling, rotated_share = _read_rope(config, family, path)
        read = Architecture(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["moe_intermediate_size" if family.sparse else "intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("head_dim") or family.defaults.get("head_dim") or config["hidden_size"] // heads,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope_theta=theta,
            rope_scaling=scaling,
            qk_norm=family.qk_norm,
            tied=config.get("tie_word_embeddings", False),
            experts=_read_experts(config, family) if family.sparse else None,
            qkv_bias=family.qkv_bias,
            gated_attention=family.hybrid,
            norm_offset=int(family.hybrid),
            rotated_share=rotated_share,
            unrotated_layers=_read_unrotated(config, path) if family.skips_rope else (),
            recurrence=_read_recurrence(config, path) if family.hybrid else None,
            rope_sections=_rope_of(config).get("mrope_section", (11, 11, 10)) if family.hybrid else (),
            nested=family.nested,
        )
    except KeyError as error:
        raise UserError(f"{path} lacks {error}.") from error
    except TypeError as error:
        raise UserError(f"{path} has a value of the wrong type, such as a number in quotes: {error}.") from error
    return validated(_FIELDS.validate_python, asdict(read), f"{path} describes no model.")


def _refuse_other_layers(config: Mapping[str, Any], family: Family, path: Path) -> None:
    for key, supported in {**_FIXED, **family.fixed}.items():
        if config.get(key) not in (None, supported) and not (key == "attention_bias" and family.qkv_bias):
            raise UserError(f"{path}: {key}={config[key]!r} is not supported, only {supported!r}.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"{path}: hidden_act={config['hidden_act']!r} is not supported, only 'silu'.")
    if not config.get("is_causal", True):  # To transformers, null is false too.
        raise UserError(f"{path}: is_causal={config['is_causal']} is not supported. A token sees only those before it.")
    known = [_FULL, *[_LINEAR] * family.hybrid]
    if others := set(config.get("layer_types") or ()).difference(known):
        raise UserError(f"{path}: layer_types with {min(others)} are not supported, only {' and '.join(known)}.")
    if key := _key_of_window(config, family):
        raise UserError(f"{path}: {key} is not supported. Every layer attends to the whole context.")


def _key_of_window(config: Mapping[str, Any], family: Family) -> str:
    """The key that turns on a sliding window, if transformers would use one."""
    kind, window = config["model_type"], config.get("sliding_window")
    if kind == "llama" or family.hybrid or not window or window >= config["max_position_embeddings"]:
        return ""
    if kind == "mistral":
        return "sliding_window"
    by_layer = "max_window_layers" in family.defaults
    if by_layer and (config.get("layer_types") or config["max_window_layers"] >= config["num_hidden_layers"]):
        return ""
    return "use_sliding_window" if config.get("use_sliding_window") else ""


def _read_experts(config: Mapping[str, Any], family: Family) -> Experts:
    count = config.get("num_local_experts") or config["num_experts"]  # transformers 5 writes the first.
    shared_width = config["shared_expert_intermediate_size"] if family.hybrid else 0
    renormalise = family.hybrid or config.get("norm_topk_prob", False)
    return Experts(count, config.get("num_experts_per_tok", 8), renormalise, shared_width)


def _read_unrotated(config: Mapping[str, Any], path: Path) -> tuple[int, ...]:
    layers, interval = range(config["num_hidden_layers"]), config["no_rope_layer_interval"]
    rotates = config.get("no_rope_layers") or [(layer + 1) % interval for layer in layers]  # There, 0 means no rope.
    if len(rotates) < len(layers):
        raise UserError(f"{path}: no_rope_layers needs an entry for each of the {len(layers)} layers.")
    return tuple(layer for layer in layers if not rotates[layer])


def _read_recurrence(config: Mapping[str, Any], path: Path) -> Recurrence:
    kinds, layers = config.get("layer_types"), config["num_hidden_layers"]
    period = [*kinds, _FULL].index(_FULL) + 1 if kinds else config["full_attention_interval"]
    if period < 2 or layers % period or (kinds and kinds != ([_LINEAR] * (period - 1) + [_FULL]) * (layers // period)):
        raise UserError(
            f"{path}: layer_types must repeat one pattern over all {layers} layers: some {_LINEAR}, then one {_FULL}."
        )
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    recurrence = Recurrence(period, *(config[f"linear_{key}"] for key in keys))
    if recurrence.value_heads % recurrence.key_heads:
        raise UserError(f"{path}: linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return recurrence


def _rope_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """As in transformers, the older `rope_scaling` replaces all of `rope_parameters`."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _read_rope(config: Mapping[str, Any], family: Family, path: Path) -> tuple[float, Llama3Scaling | None, float]:
    """The base, its scaling, and the share of a head that is rotated."""
    rope = _rope_of(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise UserError(f"{path}: rope scaling {kind!r} is not supported, only none and 'llama3'.")
    if any(isinstance(x, dict) for x in rope.values()):
        raise UserError(f"{path}: rope_parameters by the type of layer are not supported.")
    shares = [x for x in (rope.get("partial_rotary_factor"), config.get("partial_rotary_factor"), 1) if x is not None]
    if not family.hybrid and set(shares) != {1}:
        raise UserError(f"{path}: partial_rotary_factor={min(shares)} is not supported for this model_type, only 1.")
    theta = rope.get("rope_theta") or config.get("rope_theta")
    if not theta:  # A guessed base gives plausible logits on short inputs and wrong ones on long.
        raise KeyError("rope_theta")
    if kind == "default":
        return float(theta), None, shares[0]
    key = "original_max_position_embeddings"
    original = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    scaling = Llama3Scaling(rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], original)
    return float(theta), scaling, shares[0]
