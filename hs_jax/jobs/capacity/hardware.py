"""The slices and GPUs that can be planned for. Memory and peak bfloat16 rates are their makers' figures."""

import math
from typing import NamedTuple

from hs_jax.core.errors import UserError
from hs_jax.learning.kernels.gpu_memory import GPU_MEMORY_SHARE

GIB = 2**30


class Chip(NamedTuple):
    platform: str
    hbm_bytes: int  # What a program can have.
    flops: float
    layouts: dict[int, str]  # By the number in the name.
    alone: int = 8  # The most chips on a single host,
    joined: int = 8  # and those on each of several.


def _gpus(gib: float, flops: float) -> Chip:
    layouts = {count: str(count) for count in (1, 2, 4, *range(8, 257, 8))}
    return Chip("gpu", int(GPU_MEMORY_SHARE * gib * GIB), flops, layouts)


_V5P = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8", 1024: "8x8x8"}
_V6E = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
CHIPS = {
    "v5p": Chip("tpu", 95 * GIB, 459e12, _V5P, 4, 4),  # Its names count cores, of which a chip has two.
    "v6e": Chip("tpu", int(31.25 * GIB), 918e12, _V6E, 8, 4),
    "a100": _gpus(79.2, 312e12),
    "h100": _gpus(79.2, 989e12),
    "h200": _gpus(139.8, 989e12),
    "b200": _gpus(178.3, 2250e12),
}


class Hardware(NamedTuple):
    family: str
    size: int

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
    def larger(self) -> list["Hardware"]:
        return [Hardware(self.family, size) for size in self.chip.layouts if size > self.size]


def parse_topology(name: str) -> Hardware:
    family, _, size = name.lower().partition("-")
    if family not in CHIPS:
        raise UserError(f"--topology={name} is not known. Write it as v5p-32, with one of {', '.join(CHIPS)}.")
    if not (size.isdecimal() and int(size) in CHIPS[family].layouts):
        sizes = ", ".join(map(str, CHIPS[family].layouts))
        raise UserError(f"--topology={name}: the size after {family}- must be one of {sizes}.")
    return Hardware(family, int(size))
