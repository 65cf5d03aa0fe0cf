"""What sets each family of models apart from Llama, by the `model_type` of its `config.json`."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    defaults: Mapping[str, Any] = {}  # What transformers takes for a key that the config leaves out.
    fixed: Mapping[str, Any] = {}  # Keys of its own, each with the only value that is implemented.
    qk_norm: bool = False
    qkv_bias: bool = False
    sparse: bool = False
    hybrid: bool = False  # Recurrent layers, gated attention, and norms that scale by 1 + weight.
    skips_rope: bool = False  # In some layers.
    nested: str = ""  # Where its files have a vision tower, this begins the names of the language model's tensors.


_QWEN3_5 = Family(
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    fixed={"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "norm_topk_prob": True},
    qk_norm=True,
    hybrid=True,
    nested="model.language_model.",
)
FAMILIES = {
    "idefics3": Family(fixed={"model_type": "llama"}, nested="model.text_model."),
    "llama": Family(),
    "mistral": Family({"sliding_window": 4096}),
    "qwen2": Family({"sliding_window": 4096, "max_window_layers": 28}, qkv_bias=True),
    "qwen3": Family({"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128}, qk_norm=True),
    "qwen3_moe": Family({"sliding_window": 4096}, qk_norm=True, sparse=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5._replace(sparse=True),
    "qwen3_5_moe_text": _QWEN3_5._replace(sparse=True),
    "smollm3": Family({"tie_word_embeddings": True, "no_rope_layer_interval": 4}, skips_rope=True),
}
