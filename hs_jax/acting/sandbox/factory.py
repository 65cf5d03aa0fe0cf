"""Chooses the sandbox that the settings name."""

import dataclasses
import functools

from hs_jax.acting.sandbox.bubblewrap import BubblewrapSandbox, folder_digest
from hs_jax.acting.sandbox.container import ContainerSandbox, find_image
from hs_jax.acting.sandbox.lazy import LazySandbox
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import load_plugin
from hs_jax.core.protocols import Sandbox
from hs_jax.core.settings import SandboxSettings


def make_sandbox(settings: SandboxSettings, workspace: str) -> Sandbox:
    if not workspace:
        return LazySandbox(functools.partial(make_sandbox, settings))
    if settings.plugin:
        return load_plugin(settings.plugin)(settings, workspace)
    if settings.kind != "bubblewrap":
        return ContainerSandbox(settings, workspace)
    if settings.runtime:
        raise UserError(f"sandbox.runtime is {settings.runtime}, so set sandbox.kind to podman or docker.")
    return BubblewrapSandbox(settings, workspace)


def with_task_image(settings: SandboxSettings, image: str) -> SandboxSettings:
    # To bubblewrap an image is a folder, and no task may choose which of the host's folders it sees.
    if image and settings.kind == "bubblewrap" and not settings.plugin:
        raise UserError(f"A task names the image {image}, so set sandbox.kind to podman or docker.")
    return dataclasses.replace(settings, image=image) if image else settings


def image_digest(settings: SandboxSettings) -> str:
    """Changes when the image does. Empty for the host's own files, and for a plugin."""
    if settings.plugin or not settings.image:
        return ""
    if settings.kind == "bubblewrap":
        return folder_digest(settings.image)
    return find_image(settings.kind, settings.image).id
