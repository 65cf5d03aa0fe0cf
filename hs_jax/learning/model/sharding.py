"""The device mesh, and the one table that says how arrays are laid over it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from hs_jax.core.errors import UserError
from hs_jax.core.settings import MeshSettings
from hs_jax.learning.model.architecture import Architecture

AXES = ("data", "fsdp", "expert", "sequence", "tensor")  # The later an axis, the closer its devices are.

# From the meaning of an array's axis to the mesh axes that split it. Other axes are not split.
RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp", "expert"),
    "tokens": ("sequence",),
    "targets": ("sequence", "tensor"),
    "width": ("fsdp", "expert", "sequence"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
    "experts": ("expert",),
    "expert_width": ("fsdp", "sequence"),
}
ROW_ALIGNMENT = 256  # Every row length is a multiple of this.


def mesh_shape(settings: MeshSettings, architecture: Architecture, devices: int) -> dict[str, int]:
    shape = {axis: getattr(settings, axis) for axis in AXES}
    shape["fsdp"] = settings.fsdp or max(devices // math.prod(filter(None, shape.values())), 1)
    if math.prod(shape.values()) != devices:
        raise UserError(
            f"The mesh is {describe_mesh(shape)}, but there are {devices} device(s). Make the product of the mesh "
            "keys match; mesh.fsdp=0 takes what the others leave."
        )
    a = architecture
    if a.kv_heads % settings.tensor:
        raise UserError(f"mesh.tensor={settings.tensor} must divide the model's {a.kv_heads} KV heads.")
    if a.heads % (settings.tensor * settings.sequence) or ROW_ALIGNMENT % settings.sequence:
        raise UserError(
            f"mesh.sequence={settings.sequence} must be a power of 2 that, times mesh.tensor, divides the model's "
            f"{a.heads} heads."
        )
    if a.recurrence and a.recurrence.key_heads % (settings.tensor * settings.sequence):
        raise UserError(
            f"mesh.tensor times mesh.sequence must divide the {a.recurrence.key_heads} key heads of the model's "
            "recurrent layers."
        )
    if settings.expert > 1 and not a.experts:
        raise UserError(f"mesh.expert={settings.expert}, but the model has no experts. Set it to 1.")
    if a.experts and a.experts.count % settings.expert:
        raise UserError(f"mesh.expert={settings.expert} must divide the model's {a.experts.count} experts.")
    return shape


def describe_mesh(shape: dict[str, int]) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in shape.items() if size > 1 or axis == "fsdp")


def make_mesh(settings: MeshSettings, architecture: Architecture, devices: Sequence[jax.Device]) -> Mesh:
    sizes = tuple(mesh_shape(settings, architecture, len(devices)).values())
    layout = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(layout, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def sharding_for(mesh: Mesh | AbstractMesh, axes: Sequence[str | None], shape: Sequence[int]) -> NamedSharding:
    """An axis whose length its devices do not divide is left whole."""
    splits = (RULES.get(axis or "", ()) for axis in axes)
    spec = [
        split if split and length % math.prod(mesh.shape[name] for name in split) == 0 else None
        for split, length in zip(splits, shape, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(array: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding_for(mesh, axes, array.shape))


def bytes_per_chip(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def rows_per_batch(mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[name] for name in RULES["rows"])
