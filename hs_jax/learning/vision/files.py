"""A vision tower's shape and weights, from a Hugging Face folder or from a workdir's copy of them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_json
from hs_jax.learning.model.tensor_files import open_carried
from hs_jax.learning.vision.tower import Tower, Weights

Read = Callable[[str], np.ndarray]
_ACTIVATION = "gelu_pytorch_tanh"


def read_tower(folder: Path) -> tuple[Tower, Weights]:
    """The weights are NumPy's."""
    config = read_json(folder / "config.json")
    if (activation := config["vision_config"].get("hidden_act", _ACTIVATION)) != _ACTIVATION:
        raise UserError(f"model.path: the vision tower's hidden_act={activation} is not supported, only {_ACTIVATION}.")
    with open_carried(folder) as tensors:
        try:
            return (_siglip if config["model_type"] == "idefics3" else _qwen)(config, lambda key: tensors[key].read())
        except KeyError as error:
            raise UserError(f"model.path: {folder} lacks {error}, which its vision tower needs.") from error


def _qwen(config: Mapping[str, Any], read: Read) -> tuple[Tower, Weights]:
    own, start = config["vision_config"], "model.visual."
    names = {"before_attention": ["norm1"], "qkv": ["attn.qkv"], "output": ["attn.proj"], "before_mlp": ["norm2"]}
    names |= {"up": ["mlp.linear_fc1"], "down": ["mlp.linear_fc2"]}
    theta = (own.get("rope_parameters") or {}).get("rope_theta", 10_000.0)
    return Tower(own.get("num_heads", 16), own.get("spatial_merge_size", 2), 1e-6, theta), Weights(
        patch=_pair(read, start + "patch_embed.proj"),
        places=read(start + "pos_embed.weight"),  # type: ignore[arg-type]
        blocks=_blocks(read, start + "blocks", own.get("depth", 27), names),
        last_norm=_pair(read, start + "merger.norm"),
        merger=[_pair(read, f"{start}merger.linear_fc{number}") for number in (1, 2)],
    )


def _siglip(config: Mapping[str, Any], read: Read) -> tuple[Tower, Weights]:
    own, start = config["vision_config"], "model.vision_model."
    names = {"before_attention": ["layer_norm1"], "qkv": [f"self_attn.{part}_proj" for part in "qkv"]}
    names |= {"output": ["self_attn.out_proj"], "before_mlp": ["layer_norm2"], "up": ["mlp.fc1"], "down": ["mlp.fc2"]}
    merger: Any = read("model.connector.modality_projection.proj.weight"), np.zeros(())
    tower = Tower(own.get("num_attention_heads", 16), config.get("scale_factor", 2), own.get("layer_norm_eps", 1e-6))
    return tower, Weights(
        patch=_pair(read, start + "embeddings.patch_embedding"),
        places=read(start + "embeddings.position_embedding.weight"),  # type: ignore[arg-type]
        blocks=_blocks(read, start + "encoder.layers", own.get("num_hidden_layers", 12), names),
        last_norm=_pair(read, start + "post_layernorm"),
        merger=[merger],
    )


def _pair(read: Read, name: str) -> Any:
    """A convolution whose stride is its size is a matrix."""
    weight = read(f"{name}.weight")
    return weight.reshape(len(weight), -1) if weight.ndim > 2 else weight, read(f"{name}.bias")


def _blocks(read: Read, start: str, count: int, names: Mapping[str, list[str]]) -> dict[str, Any]:
    def stack(parts: list[str], kind: str) -> np.ndarray:
        return np.stack([np.concatenate([read(f"{start}.{n}.{part}.{kind}") for part in parts]) for n in range(count)])

    return {name: (stack(parts, "weight"), stack(parts, "bias")) for name, parts in names.items()}
