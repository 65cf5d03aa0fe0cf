"""A model's shape, read from its `config.json`. What the decoder does not implement is refused, not ignored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_json
from hs_jax.core.settings import LoraSettings, split_list

MODEL_TYPES = ("qwen3", "qwen3_moe", "llama")
_FIXED: dict[str, Any] = {
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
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
    # These two come from a run's config, not from the model's.
    adapters: Adapters | None = None
    critic: bool = False  # It ends in a value head, not in logits.


def with_lora(architecture: Architecture, lora: LoraSettings) -> Architecture:
    adapters = Adapters(lora.rank, lora.alpha, tuple(split_list(lora.targets))) if lora.rank else None
    return replace(architecture, adapters=adapters)


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    config = read_json(path)
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        raise UserError(f"{path}: model_type {kind} is not supported. Use a Qwen3, Qwen3-MoE or Llama model.")
    try:
        _refuse_other_layers(config, path)
        heads, sparse = config["num_attention_heads"], kind == "qwen3_moe"
        head_width = config.get("head_dim") or (128 if kind == "qwen3" else config["hidden_size"] // heads)
        theta, scaling = _read_rope(config, path)
        return Architecture(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["moe_intermediate_size" if sparse else "intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope_theta=theta,
            rope_scaling=scaling,
            qk_norm=kind != "llama",
            tied=config.get("tie_word_embeddings", False),
            experts=_read_experts(config) if sparse else None,
        )
    except KeyError as error:
        raise UserError(f"{path} lacks {error}.") from error


def _refuse_other_layers(config: Mapping[str, Any], path: Path) -> None:
    for key, supported in _FIXED.items():
        if config.get(key) not in (None, supported):
            raise UserError(f"{path}: {key}={config[key]!r} is not supported, only {supported!r}.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"{path}: hidden_act={config['hidden_act']!r} is not supported, only 'silu'.")
    if not config.get("is_causal", True):  # To transformers, null is false too.
        raise UserError(f"{path}: is_causal={config['is_causal']} is not supported. A token sees only those before it.")
    if others := set(config.get("layer_types") or ()) - {"full_attention"}:
        raise UserError(f"{path}: layer_types with {min(others)} are not supported, only full_attention.")
    if _has_window(config):
        raise UserError(f"{path}: use_sliding_window is not supported. Every layer attends to the whole context.")


def _has_window(config: Mapping[str, Any]) -> bool:
    """A Llama's logits under transformers do not depend on that key."""
    kind = config["model_type"]
    window = config.get("sliding_window", 4096)
    if kind == "llama" or not window or window >= config["max_position_embeddings"]:
        return False
    if kind == "qwen3" and (
        config.get("layer_types") or config.get("max_window_layers", 28) >= config["num_hidden_layers"]
    ):
        return False
    return bool(config.get("use_sliding_window"))


def _read_experts(config: Mapping[str, Any]) -> Experts:
    count = config.get("num_local_experts") or config["num_experts"]  # transformers 5 writes the first.
    return Experts(count, config.get("num_experts_per_tok", 8), config.get("norm_topk_prob", False))


def _read_rope(config: Mapping[str, Any], path: Path) -> tuple[float, Llama3Scaling | None]:
    """As in transformers, the older `rope_scaling` replaces all of `rope_parameters`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise UserError(f"{path}: rope scaling {kind!r} is not supported, only none and 'llama3'.")
    if rope.get("partial_rotary_factor") not in (None, 1) or any(isinstance(x, dict) for x in rope.values()):
        raise UserError(f"{path}: rope with a partial_rotary_factor, or by the type of layer, is not supported.")
    theta = rope.get("rope_theta") or config.get("rope_theta")
    if not theta:  # A guessed base gives plausible logits on short inputs and wrong ones on long.
        raise KeyError("rope_theta")
    if kind == "default":
        return float(theta), None
    key = "original_max_position_embeddings"
    original = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    return float(theta), Llama3Scaling(rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], original)
