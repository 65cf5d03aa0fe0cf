"""Runs the frozen vision tower, and remembers its results. The sampler and the trainer of a process share one."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Float

from hs_jax.core.image_processor import ImageProcessor
from hs_jax.core.trajectory.images import Image
from hs_jax.learning.vision.files import read_tower
from hs_jax.learning.vision.tower import QUERIES, Tower, Weights, encode, patch_places

Embeddings = Float[np.ndarray, "tokens width"]
_MEMORY_SHARE = 1 / 8  # Of the host's.


class Encoder:
    """It loads nothing before the first image, and then onto this process's first device."""

    def __init__(self, processor: ImageProcessor, find_weights: Callable[[], Path], dtype: jnp.dtype) -> None:
        self._encoded = 0
        self._processor, self._find_weights, self.dtype = processor, find_weights, dtype
        self._known, self._room = OrderedDict[str, Embeddings](), int(_MEMORY_SHARE * psutil.virtual_memory().total)
        self._lock = threading.Lock()  # So that a group, which asks for its first image all at once, encodes it once.

    def __call__(self, image: Image) -> Embeddings:
        with self._lock:
            if image.name not in self._known:
                self._known[image.name] = fresh = self._encode(image)
                self._room -= fresh.nbytes
                self._encoded += 1
            self._known.move_to_end(image.name)
            while self._room < 0 and len(self._known) > 1:
                self._room += self._known.popitem(last=False)[1].nbytes
            return self._known[image.name]

    def take_count(self) -> int:
        """How many images were encoded since the last call."""
        with self._lock:
            count, self._encoded = self._encoded, 0
        return count

    @functools.cached_property
    def _tower(self) -> tuple[Tower, Weights]:
        tower, weights = read_tower(self._find_weights())
        return tower, jax.tree.map(lambda x: jax.device_put(x.astype(self.dtype), jax.local_devices()[0]), weights)

    def _encode(self, image: Image) -> Embeddings:
        (tower, weights), (tiles, rows, columns) = self._tower, self._processor.patches(image)
        count, per_token = rows * columns, tower.merge**2
        padding = (0, _padded_length(count, int(np.lcm(QUERIES, per_token))) - count), (0, 0)
        places, grid = np.pad(patch_places(rows, columns, tower.merge), padding), np.array([rows, columns])
        encoded = [encode(tower, weights, np.pad(tile, padding), places, grid) for tile in tiles]
        whole = np.concatenate([tokens[: count // per_token] for tokens in jax.device_get(encoded)])
        if len(whole) != (wanted := self._processor.text_for(image).count(self._processor.placeholder)):
            raise RuntimeError(f"The image {image.name} has {len(whole)} embeddings for {wanted} placeholders.")
        return whole


def _padded_length(count: int, unit: int) -> int:
    """One of four lengths in each doubling, since each is a program to compile."""
    step = unit << max((count // unit).bit_length() - 3, 0)
    return count + -count % step
