"""A run as a plan sees it: settings, a model's shape, and hardware."""

from pathlib import Path
from typing import NamedTuple

from jax.sharding import AbstractMesh

from hs_jax.experiment.models import locate_model
from hs_jax.learn.packing import bucket_sizes
from hs_jax.model.architecture import Architecture, read_architecture
from hs_jax.model.sharding import mesh_shape
from hs_jax.planning.hardware import Hardware
from hs_jax.settings import Settings
from hs_jax.textfiles import read_json
from hs_jax.training.plan import longest_row

_SHAPES = Path(__file__).parent / "shapes"  # Of the paper's models, so that its configs can be planned offline.


class Workload(NamedTuple):
    settings: Settings
    architecture: Architecture
    context_tokens: int
    hardware: Hardware

    @property
    def row_tokens(self) -> int:
        return bucket_sizes(longest_row(self.settings, self.context_tokens))[-1]

    @property
    def mesh(self) -> AbstractMesh:
        shape = mesh_shape(self.settings.mesh, self.architecture, self.hardware.chips)
        return AbstractMesh(tuple(shape.values()), tuple(shape))


def workload_of(settings: Settings, hardware: Hardware) -> Workload:
    shipped = {str(folder.relative_to(_SHAPES)): folder for folder in _SHAPES.glob("*/*")}
    folder = shipped.get(settings.model.path) or locate_model(settings.model).folder
    context_tokens = read_json(folder / "config.json").get("max_position_embeddings") or 2**31
    return Workload(settings, read_architecture(folder), context_tokens, hardware)
