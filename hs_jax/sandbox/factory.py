"""Chooses the sandbox that the settings name."""

from hs_jax.plugins import load_plugin
from hs_jax.protocols import Sandbox
from hs_jax.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.settings import SandboxSettings


def make_sandbox(settings: SandboxSettings, workspace: str) -> Sandbox:
    factory = load_plugin(settings.plugin) if settings.plugin else BubblewrapSandbox
    return factory(settings, workspace)
