"""A model's shape, read from its `config.json`. What the decoder does not implement is refused, not ignored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hs_jax.errors import UserError
from hs_jax.textfiles import read_json

MODEL_TYPES = ("qwen3", "llama")
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
    vocabulary: int  # Rows of the embedding, which may be more than the tokenizer has ids.
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    norm_epsilon: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qk_norm: bool
    tied: bool


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    config = read_json(path)
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        raise UserError(f"{path}: model_type {kind} is not supported. Use a dense Qwen3 or a Llama model.")
    for key, supported in _FIXED.items():
        if config.get(key) not in (None, supported):
            raise UserError(f"{path}: {key}={config[key]!r} is not supported, only {supported!r}.")
    try:
        heads, qwen = config["num_attention_heads"], kind == "qwen3"
        theta, scaling = _read_rope(config, path)
        return Architecture(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=config["head_dim"] if qwen else config.get("head_dim") or config["hidden_size"] // heads,
            norm_epsilon=config["rms_norm_eps"],
            rope_theta=theta,
            rope_scaling=scaling,
            qk_norm=qwen,
            tied=config.get("tie_word_embeddings", False),
        )
    except KeyError as error:
        raise UserError(f"{path} lacks {error}.") from error


def _read_rope(config: Mapping[str, Any], path: Path) -> tuple[float, Llama3Scaling | None]:
    rope = dict(config.get("rope_parameters") or {}) | dict(config.get("rope_scaling") or {})
    theta = rope.get("rope_theta") or config.get("rope_theta")
    if not theta:  # A guessed base gives plausible logits on short inputs and wrong ones on long.
        raise KeyError("rope_theta")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise UserError(f"{path}: rope scaling {kind!r} is not supported, only none and 'llama3'.")
    fields = Llama3Scaling.__dataclass_fields__
    return float(theta), Llama3Scaling(**{name: rope[name] for name in fields}) if kind == "llama3" else None
