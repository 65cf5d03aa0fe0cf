"""The slices and GPUs that can be planned for. Memory and peak bfloat16 rates are their makers' figures.

A TPU's bandwidth is from cloud.google.com/tpu/docs/v5p and /v6e, and a GPU's from `gpus.py`.
"""

import math
from typing import NamedTuple

from hs_jax.core.errors import UserError
from hs_jax.jobs.capacity.gpus import GPUS
from hs_jax.learning.kernels.gpu_memory import GPU_MEMORY_SHARE

GIB = 2**30
_MOST_GPUS = 512


class Chip(NamedTuple):
    platform: str
    hbm_bytes: int  # What a program can have.
    flops: float
    bytes_per_second: float  # Of its memory.
    layouts: dict[int, str]  # By the number in the name.
    alone: int = 8  # The most chips on a single host,
    joined: int = 8  # and those on each of several.


def _gpus(family: str, gib: float, flops: float) -> Chip:
    layouts = {count: str(count) for count in range(1, _MOST_GPUS + 1)}
    return Chip("gpu", int(GPU_MEMORY_SHARE * gib * GIB), flops, GPUS[family].memory_per_second, layouts)


_V5P = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8", 1024: "8x8x8"}
_V6E = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
CHIPS = {
    "v5p": Chip("tpu", 95 * GIB, 459e12, 2765e9, _V5P, 4, 4),  # Its names count cores, of which a chip has two.
    "v6e": Chip("tpu", int(31.25 * GIB), 918e12, 1638e9, _V6E, 8, 4),
    "a100": _gpus("a100", 79.2, 312e12),
    "h100": _gpus("h100", 79.2, 989e12),
    "h200": _gpus("h200", 139.8, 989e12),
    "b200": _gpus("b200", 178.3, 2250e12),
}


class Hardware(NamedTuple):
    """GPUs, or one TPU slice."""

    family: str
    size: int
    beside: str = ""  # What its name had after a plus: the servers' slices.

    def __str__(self) -> str:
        return f"{self.family}-{self.size}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.family]

    @property
    def layout(self) -> str:
        return self.chip.layouts[self.size]

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.layout.split("x")))

    @property
    def chips_on_a_host(self) -> int:
        return self.chips if self.chips <= self.chip.alone else self.chip.joined

    @property
    def sizes(self) -> list["Hardware"]:
        """All of its family, smallest first."""
        return [Hardware(self.family, size) for size in self.chip.layouts]


def parse_topology(name: str) -> Hardware:
    first, _, beside = name.lower().partition("+")
    family, _, size = first.partition("-")
    if family not in CHIPS:
        raise UserError(f"--topology={name} is not known. Write it as v5p-32, with one of {', '.join(CHIPS)}.")
    if not (size.isdecimal() and int(size) in CHIPS[family].layouts):
        is_gpu = CHIPS[family].platform == "gpu"
        sizes = f"from 1 to {_MOST_GPUS}" if is_gpu else f"one of {', '.join(map(str, CHIPS[family].layouts))}"
        raise UserError(f"--topology={name}: the size after {family}- must be {sizes}.")
    return Hardware(family, int(size), beside)
