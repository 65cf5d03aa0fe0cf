"""A run as a plan sees it: settings, a model's shape, and hardware."""

from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from hs_jax.acting.chat.budget import longest_sequence
from hs_jax.acting.sglang.sizing import chips_to_launch
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import read_context_tokens
from hs_jax.core.settings import Settings
from hs_jax.jobs.capacity.allocation import Allocation, allocate
from hs_jax.jobs.capacity.hardware import Hardware
from hs_jax.jobs.setup.models import locate_model
from hs_jax.jobs.training.prepare import longest_row
from hs_jax.learning.model.architecture import Architecture, read_architecture
from hs_jax.learning.model.decoder import compute_dtype
from hs_jax.learning.model.sharding import mesh_shape
from hs_jax.learning.update.packing import bucket_sizes

_SHAPES = Path(__file__).parent / "shapes"  # Of the paper's models, so that its configs can be planned offline.


class Workload(NamedTuple):
    settings: Settings
    architecture: Architecture
    context_tokens: int
    hardware: Hardware

    @property
    def server_chips(self) -> int:
        return chips_to_launch(self.settings)

    @property
    def allocation(self) -> Allocation:
        return allocate(self.hardware, self.server_chips)

    @property
    def trainer_chips(self) -> int:
        return self.allocation.trainer

    @property
    def samples_on_trainer(self) -> bool:
        return not (self.settings.engine.plugin or self.settings.sglang.servers or self.settings.sglang.chips)

    @property
    def dtype(self) -> jnp.dtype:
        return compute_dtype(self.settings.model.dtype, self.hardware.chip.platform)

    @property
    def longest_sequence(self) -> int:
        return longest_sequence(self.settings.rollout, self.context_tokens)

    @property
    def row_tokens(self) -> int:
        return bucket_sizes(longest_row(self.settings, self.context_tokens))[-1]

    @property
    def mesh(self) -> AbstractMesh:
        chips = self.allocation
        try:
            shape = mesh_shape(self.settings.mesh, self.architecture, chips.trainer)
        except UserError as error:
            raise UserError(f"{error} Of {chips.name}, {chips.trainer} chips train.") from error
        return AbstractMesh(tuple(shape.values()), tuple(shape))


def workload_of(settings: Settings, hardware: Hardware) -> Workload:
    shipped = {str(folder.relative_to(_SHAPES)): folder for folder in _SHAPES.glob("*/*")}
    folder = shipped.get(settings.model.path) or locate_model(settings.model).folder
    work = Workload(settings, read_architecture(folder), read_context_tokens(folder), hardware)
    if hardware.beside and (given := f"{hardware}+{hardware.beside}") != work.allocation.name:
        raise UserError(
            f"--topology={given} does not go with {work.server_chips} chips for servers (sglang.chips). "
            f"Write --topology={work.allocation.name}."
        )
    return work
