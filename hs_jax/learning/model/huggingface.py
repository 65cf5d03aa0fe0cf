"""Weights in from, and out to, a Hugging Face folder of safetensors."""

import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from safetensors.numpy import save

from hs_jax.core.files.models import CARRIED, NAMED_WEIGHTS, WEIGHT_INDEX, copy_description
from hs_jax.core.files.text import read_json
from hs_jax.learning.model.architecture import Architecture, read_architecture
from hs_jax.learning.model.decoder import Decoder
from hs_jax.learning.model.sharding import sharding_for
from hs_jax.learning.model.tensor_files import FUSED, Whole, open_carried, open_tensors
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
    """Writes `Decoder.named_weights()`, beside the config, tokenizer and untrained tensors of the folder `description`.

    Only one shard is in memory at a time, and no file is renamed.
    """
    copy_description(description, out)
    config = read_json(description / "config.json")
    config.pop(NAMED_WEIGHTS, None)
    for part in (config, config.get("text_config") or {}):
        part |= {key: np.dtype(dtype).name for key in ("dtype", "torch_dtype") if key == "dtype" or key in part}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    architecture = read_architecture(description)
    prefix = architecture.nested if architecture.nested and "text_config" in config else "model."
    tensors = {re.sub(r"^model\.", prefix, key): whole for key, whole in _as_published(weights, architecture, dtype)}
    with open_carried(description) as carried:
        _write_shards(tensors | carried, out)


def keep_carried(folder: Path, description: Path) -> None:
    """Copies the model's untrained tensors into the folder `description`, from which it can then be exported."""
    with open_carried(folder) as carried:
        (description / CARRIED).write_bytes(save({key: whole.read() for key, whole in carried.items()}))


def _write_shards(tensors: Mapping[str, Whole], out: Path) -> None:
    sizes, keys = [whole.bytes for whole in tensors.values()], iter(tensors)
    counts = _tensors_per_shard(sizes)
    files: dict[str, str] = {}
    for number, count in enumerate(counts, start=1):
        file = "model.safetensors" if len(counts) == 1 else f"model-{number:05d}-of-{len(counts):05d}.safetensors"
        shard = {key: np.ascontiguousarray(tensors[key].read()) for key in itertools.islice(keys, count)}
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


def _as_published(weights: Mapping[str, Any], a: Architecture, dtype: DTypeLike) -> Iterator[tuple[str, Whole]]:
    """Qwen3 has a tensor for each expert. Qwen3.5 has one over all of a layer's, with gate and up joined."""
    table, itemsize = weight_table(a), np.dtype(dtype).itemsize

    @functools.lru_cache(maxsize=1)  # A layer at a time, since JAX keeps the host's copy for as long as an array lives.
    def fetch(name: str, layer: tuple[int, ...]) -> np.ndarray:
        return np.asarray(weights[name][layer].astype(dtype))

    def one(name: str, place: tuple[int, ...]) -> np.ndarray:
        return fetch(name, place[:1])[place[1:]]

    def joined(parts: Iterable[tuple[str, int]]) -> np.ndarray:
        return np.concatenate([fetch(name, (index,)) for name, index in parts], axis=1)

    fused: dict[str, list[tuple[str, int]]] = {}
    for name, weight in table.items():
        if a.recurrence and "experts" in weight.axes:
            owner, _, last = weight.hugging_face_name.removesuffix(".weight").rpartition(".{}.")
            whole = next(whole for whole, parts in FUSED.items() if last in parts)
            for index, layer in enumerate(weight.layers):
                fused.setdefault(f"{owner.format(layer)}.{whole}", []).append((name, index))
            continue
        size = math.prod(weight.shape[weight.stacked :]) * itemsize
        for place, key in np.ndenumerate(_tensor_names(weight)):
            yield key, Whole(size, functools.partial(one, name, place))
    for key, parts in fused.items():
        size = sum(math.prod(table[name].shape[1:]) for name, _ in parts) * itemsize
        yield key, Whole(size, functools.partial(joined, parts))


def _tensor_names(weight: Weight) -> np.ndarray:
    """An array of strings, over the weight's stacked axes."""
    shape = weight.shape[: weight.stacked]
    places = itertools.product(*[weight.layers, *map(range, shape[1:])][: len(shape)])
    return np.array([weight.hugging_face_name.format(*place) for place in places], object).reshape(shape)


def _tensor_shapes(table: Mapping[str, Weight]) -> dict[str, tuple[int, ...]]:
    """By their names in the files."""
    return {name: weight.shape[weight.stacked :] for weight in table.values() for name in _tensor_names(weight).flat}
