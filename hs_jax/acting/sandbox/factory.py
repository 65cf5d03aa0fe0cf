"""Chooses the sandbox that the settings name."""

import dataclasses
import functools
from typing import Any

from hs_jax.acting.sandbox.bubblewrap import BubblewrapSandbox, folder_digest
from hs_jax.acting.sandbox.container import ContainerSandbox
from hs_jax.acting.sandbox.engine import find_image
from hs_jax.acting.sandbox.kubernetes.pod import PodSandbox
from hs_jax.acting.sandbox.lazy import LazySandbox
from hs_jax.acting.sandbox.machine import MachineSandbox
from hs_jax.acting.sandbox.spec import Machine
from hs_jax.acting.sandbox.supervised import SupervisedSandbox
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import load_plugin
from hs_jax.core.protocols import Sandbox
from hs_jax.core.settings import SandboxSettings

_KINDS: dict[str, type[SupervisedSandbox[Any]]] = {
    "bubblewrap": BubblewrapSandbox,
    "podman": ContainerSandbox,
    "docker": ContainerSandbox,
    "kubernetes": PodSandbox,
}
_USE_IMAGES = "set sandbox.kind to podman or docker, or to kubernetes"


def make_sandbox(settings: SandboxSettings, workspace: str, machine: Machine | None = None) -> Sandbox:
    if machine:
        require_images(settings)
        make = functools.partial(_KINDS[settings.kind], machine.applied_to(settings), workspace, machine)
        return MachineSandbox(settings, machine, make)
    if not workspace:
        return LazySandbox(functools.partial(make_sandbox, settings))
    if settings.plugin:
        return load_plugin(settings.plugin)(settings, workspace)
    if settings.runtime and settings.kind == "bubblewrap":
        raise UserError(f"sandbox.runtime is {settings.runtime}, so {_USE_IMAGES}.")
    return _KINDS[settings.kind](settings, workspace)


def require_images(settings: SandboxSettings) -> None:
    if settings.plugin or settings.kind == "bubblewrap":
        without = ", and leave sandbox.plugin empty" * bool(settings.plugin)
        raise UserError(f"Harbor tasks run in their own images, so {_USE_IMAGES}{without}.")


def with_task_image(settings: SandboxSettings, image: str) -> SandboxSettings:
    # To bubblewrap an image is a folder, and no task may choose which of the host's folders it sees.
    if image and settings.kind == "bubblewrap" and not settings.plugin:
        raise UserError(f"A task names the image {image}, so {_USE_IMAGES}.")
    return dataclasses.replace(settings, image=image) if image else settings


def image_digest(settings: SandboxSettings) -> str:
    """Changes when the image does, except in a cluster. Empty for the host's own files, and for a plugin."""
    if settings.plugin or not settings.image:
        return ""
    if settings.kind == "bubblewrap":
        return folder_digest(settings.image)
    return settings.image if settings.kind == "kubernetes" else find_image(settings.kind, settings.image).id
