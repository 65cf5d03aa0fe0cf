"""Weights in from, and out to, a Hugging Face folder of safetensors."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from safetensors.numpy import save

from hs_jax.core.files.models import NAMED_WEIGHTS, WEIGHT_INDEX, copy_description
from hs_jax.core.files.text import read_json
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.tensor_files import open_tensors
from hs_jax.learning.model.weights import Weight, weight_table

SHARD_BYTES = 1 << 30


def load_decoder(folder: Path, mesh: Mesh, dtype: DTypeLike = np.float32) -> Decoder:
    """Each device's shard is read straight from the files."""
    architecture = read_architecture(folder)
    table = weight_table(architecture)
    with open_tensors(folder, _tensor_shapes(table)) as tensors:

        def read(weight: Weight, index: Any) -> np.ndarray:
            names = _tensor_names(weight)[*index[: weight.stacked], ...]
            parts = np.stack(
                [tensors[name].read(index[weight.stacked :]) for name in names.flat], dtype=dtype, casting="unsafe"
            )
            return parts.reshape(*names.shape, *parts.shape[1:])

        weights = {
            name: jax.make_array_from_callback(
                weight.shape, sharding_for(mesh, weight.axes, weight.shape), functools.partial(read, weight)
            )
            for name, weight in table.items()
        }
    return Decoder(architecture, weights)


def save_model(weights: Mapping[str, Any], description: Path, out: Path, dtype: DTypeLike = np.float32) -> None:
    """Writes `Decoder.named_weights()`, beside the config and tokenizer of the folder `description`.

    Only one shard is in memory at a time, and no file is renamed.
    """
    table = weight_table(read_architecture(description))
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape in _tensor_shapes(table).values()]
    counts = _tensors_per_shard(sizes)

    copy_description(description, out)
    config = read_json(description / "config.json")
    config.pop(NAMED_WEIGHTS, None)
    config |= {key: np.dtype(dtype).name for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    tensors = (tensor for name, weight in table.items() for tensor in _unstacked(weights[name], weight, dtype))
    files: dict[str, str] = {}
    for number, count in enumerate(counts, start=1):
        file = "model.safetensors" if len(counts) == 1 else f"model-{number:05d}-of-{len(counts):05d}.safetensors"
        shard = dict(itertools.islice(tensors, count))
        (out / file).write_bytes(save(shard, metadata={"format": "pt"}))  # `save_file` would rename.
        files |= dict.fromkeys(shard, file)
    if len(counts) > 1:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": files}
        (out / WEIGHT_INDEX).write_text(json.dumps(index))


def _tensors_per_shard(sizes: Iterable[int]) -> list[int]:
    counts, room = [], 0
    for size in sizes:
        if size > room:
            counts.append(0)
            room = SHARD_BYTES
        counts[-1] += 1
        room -= size
    return counts


def _unstacked(array: Any, weight: Weight, dtype: DTypeLike) -> Iterator[tuple[str, np.ndarray]]:
    """Fetched a layer at a time, since JAX keeps the host's copy for as long as an array lives."""
    names = _tensor_names(weight)
    for layer in np.ndindex(names.shape[:1]):
        part = np.asarray(array[layer].astype(dtype))
        for place, key in np.ndenumerate(names[*layer, ...]):
            yield key, np.ascontiguousarray(part[place])


def _tensor_names(weight: Weight) -> np.ndarray:
    """An array of strings, over the weight's stacked axes."""
    shape = weight.shape[: weight.stacked]
    return np.array([weight.hugging_face_name.format(*place) for place in np.ndindex(shape)], object).reshape(shape)


def _tensor_shapes(table: Mapping[str, Weight]) -> dict[str, tuple[int, ...]]:
    """By their names in the files."""
    return {name: weight.shape[weight.stacked :] for weight in table.values() for name in _tensor_names(weight).flat}
