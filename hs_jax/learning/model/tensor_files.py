"""A folder's tensors under the names that we write, from any layout of safetensors that transformers reads."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped
from safetensors import SafetensorError, safe_open

from hs_jax.core.errors import UserError
from hs_jax.core.files.models import CARRIED, WEIGHT_INDEX, WEIGHTS, weight_files
from hs_jax.core.terminal import warn
from hs_jax.learning.model.architecture import read_architecture

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Vision towers, and the layers that draft tokens for speculative decoding.
_UNTRAINED = ("model.visual.", "model.vision_model.", "model.connector.", "mtp.")
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # Each over all of a layer's experts.
_DTYPES = ("F32", "BF16", "F16", "F64")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[tuple[slice, ...]], Shaped[np.ndarray, "..."]]


class Whole(NamedTuple):
    """A tensor that is yet to be fetched, so that it can be written."""

    bytes: int
    read: Callable[[], Shaped[np.ndarray, "..."]]


@contextlib.contextmanager
def open_tensors(folder: Path, expected: Mapping[str, tuple[int, ...]]) -> Iterator[dict[str, Tensor]]:
    """They are known to have the `expected` shapes."""
    with contextlib.ExitStack() as stack:
        tensors: dict[str, Tensor] = {}
        nested = read_architecture(folder).nested
        for key, file in _keys(stack, folder, _checked_files(folder)):
            if not (nested and key.startswith(_UNTRAINED)):
                tensors |= _renamed(key.replace(nested or "model.language_model.", "model.", 1), file.get_slice(key))
        if _HEAD in tensors and _HEAD not in expected:  # Tied weights may be stored under either name, or both.
            _check_tied(tensors.setdefault(_EMBEDDING, tensors[_HEAD]), tensors.pop(_HEAD), folder)
        _check_shapes(tensors, expected, folder)
        yield tensors


def carries_tensors(folder: Path) -> bool:
    """Whether the model is of a family that has tensors which are never trained."""
    return bool(read_architecture(folder).nested)


@contextlib.contextmanager
def open_carried(folder: Path) -> Iterator[dict[str, Whole]]:
    """The tensors that go from a model to its exports as they are. A workdir has a copy of them."""
    with contextlib.ExitStack() as stack:
        names = [CARRIED] if (folder / CARRIED).exists() else weight_files(folder)
        keys = _keys(stack, folder, names if carries_tensors(folder) else [])
        yield {key: _whole(file, key) for key, file in keys if key.startswith(_UNTRAINED)}


def _whole(file: Any, key: str) -> Whole:
    read = functools.partial(file.get_tensor, key)
    return Whole(read().nbytes, read)


def _keys(stack: contextlib.ExitStack, folder: Path, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each with its file, which stays open as long as `stack`."""
    for name in names:
        try:
            file = stack.enter_context(safe_open(folder / name, framework="numpy"))
        except (OSError, SafetensorError) as error:
            raise UserError(f"model.path: cannot read the weights in {folder / name}: {error}") from error
        yield from ((key, file) for key in file.keys())  # noqa: SIM118 (not a dict)


def _checked_files(folder: Path) -> list[str]:
    names = weight_files(folder)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"model.path: {folder} holds a PEFT adapter. Merge it, or remove adapter_config.json.")
    if not all((folder / name).exists() for name in names) and any(folder.glob("pytorch_model*.bin")):
        raise UserError(
            f"model.path: the weights in {folder} are pickles, which can run code. Load them with transformers, and "
            "write safetensors with save_pretrained."
        )
    if names == [WEIGHTS] and (folder / WEIGHT_INDEX).exists() and any(folder.glob("model-*-of-*.safetensors")):
        warn(f"{folder} holds {WEIGHTS} and shards too. As in transformers, the shards are not read.")
    return names


def _renamed(key: str, stored: Any) -> Iterator[tuple[str, Tensor]]:
    if key.startswith(("embed_tokens.", "layers.", "norm.")):  # Saved without its head.
        key = f"model.{key}"
    if key.startswith(("model.", "lm_head.")) and stored.get_dtype() not in _DTYPES:
        raise UserError(f"model.path: {key} is stored as {stored.get_dtype()}. Quantised weights are not supported.")
    shape, (owner, _, last) = tuple(stored.get_shape()), key.rpartition(".")
    if not (owner.endswith(".experts") and last in FUSED and len(shape) == 3):
        yield key, Tensor(shape, stored.__getitem__)
        return
    rows = shape[1] // len(FUSED[last])
    for expert, part in np.ndindex(shape[0], len(FUSED[last])):
        read = functools.partial(_read_fused, stored, expert, range(part * rows, (part + 1) * rows))
        yield f"{owner}.{expert}.{FUSED[last][part]}.weight", Tensor((rows, shape[2]), read)


def _read_fused(stored: Any, expert: int, rows: range, index: tuple[slice, ...]) -> Shaped[np.ndarray, "rows columns"]:
    rows = rows[index[0]]
    return stored[expert : expert + 1, rows.start : rows.stop, index[1]][0]


def _check_tied(embedding: Tensor, head: Tensor, folder: Path) -> None:
    if head is not embedding and not np.array_equal(head.read((slice(None),)), embedding.read((slice(None),))):
        raise UserError(
            f"model.path: {_HEAD} in {folder} differs from the embedding, to which config.json ties it. "
            "To use both, as transformers would, set tie_word_embeddings to false there."
        )


def _check_shapes(tensors: Mapping[str, Tensor], expected: Mapping[str, tuple[int, ...]], folder: Path) -> None:
    for name, shape in expected.items():
        if name not in tensors:
            raise UserError(f"model.path: the weights in {folder} lack {name}.")
        if (found := tensors[name].shape) != shape:
            raise UserError(f"model.path: {name} in {folder} has shape {found}, but config.json implies {shape}.")
    spare = sorted(name for name in tensors.keys() - expected.keys() if not name.endswith("rotary_emb.inv_freq"))
    if inner := [name for name in spare if name.startswith(("model.", "lm_head."))]:
        raise UserError(f"model.path: the weights in {folder} hold {inner[0]}, which config.json has no place for.")
    if spare:  # Such as another trainer's value head.
        warn(f"{folder} holds tensors that are no part of the language model, and are left out: {', '.join(spare[:5])}")
