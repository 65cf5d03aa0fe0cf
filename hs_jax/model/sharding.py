"""The device mesh, and the one table that says how arrays are laid over it."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hs_jax.errors import UserError
from hs_jax.model.architecture import Architecture
from hs_jax.settings import MeshSettings

AXES = ("data", "fsdp", "tensor")

# From the meaning of an array's axis to the mesh axes that split it. Other axes are not split.
RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
}


def make_mesh(settings: MeshSettings, architecture: Architecture, devices: Sequence[jax.Device]) -> Mesh:
    fsdp = settings.fsdp or max(len(devices) // (settings.data * settings.tensor), 1)
    shape = (settings.data, fsdp, settings.tensor)
    if math.prod(shape) != len(devices):
        raise UserError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, shape))}, but JAX sees "
            f"{len(devices)} device(s). Make the product match; mesh.fsdp=0 takes what the others leave."
        )
    if architecture.kv_heads % settings.tensor:
        raise UserError(f"mesh.tensor={settings.tensor} must divide the model's {architecture.kv_heads} KV heads.")
    return jax.make_mesh(shape, AXES, axis_types=(AxisType.Auto,) * len(AXES), devices=devices)


def sharding_for(mesh: Mesh, axes: Sequence[str | None], shape: Sequence[int]) -> NamedSharding:
    """An axis whose length its devices do not divide is left whole."""
    splits = (RULES.get(axis or "", ()) for axis in axes)
    spec = [
        split if split and length % math.prod(mesh.shape[name] for name in split) == 0 else None
        for split, length in zip(splits, shape, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(array: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding_for(mesh, axes, array.shape))


def rows_per_batch(mesh: Mesh) -> int:
    return math.prod(mesh.shape[name] for name in RULES["rows"])
