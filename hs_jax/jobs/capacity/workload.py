"""A run as a plan sees it: settings, a model's shape, and hardware."""

from pathlib import Path
from typing import NamedTuple

from jax.sharding import AbstractMesh

from hs_jax.acting.chat.budget import longest_sequence
from hs_jax.acting.sglang.sizing import chips_to_launch
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import read_context_tokens
from hs_jax.core.settings import Settings
from hs_jax.jobs.capacity.hardware import Hardware
from hs_jax.jobs.setup.models import locate_model
from hs_jax.jobs.training.prepare import longest_row
from hs_jax.learning.model.architecture import Architecture, read_architecture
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
    def trainer_chips(self) -> int:
        """Only on a single GPU machine do the servers' chips come out of the hardware that is named."""
        hardware = self.hardware
        shared = hardware.chip.platform == "gpu" and hardware.chips == hardware.chips_on_a_host
        if (chips := hardware.chips - self.server_chips * shared) < 1:
            raise UserError(f"sglang.chips={self.server_chips} leaves the trainer none of {hardware}. Lower it.")
        return chips

    @property
    def longest_sequence(self) -> int:
        return longest_sequence(self.settings.rollout, self.context_tokens)

    @property
    def row_tokens(self) -> int:
        return bucket_sizes(longest_row(self.settings, self.context_tokens))[-1]

    @property
    def mesh(self) -> AbstractMesh:
        shape = mesh_shape(self.settings.mesh, self.architecture, self.trainer_chips)
        return AbstractMesh(tuple(shape.values()), tuple(shape))


def workload_of(settings: Settings, hardware: Hardware) -> Workload:
    shipped = {str(folder.relative_to(_SHAPES)): folder for folder in _SHAPES.glob("*/*")}
    folder = shipped.get(settings.model.path) or locate_model(settings.model).folder
    return Workload(settings, read_architecture(folder), read_context_tokens(folder), hardware)
