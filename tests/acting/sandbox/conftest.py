"""The kinds of sandbox. Each test that takes `settings` or `sandbox` runs on all of them."""

import dataclasses
import shutil
import subprocess

import pytest

from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.core.settings import SandboxSettings
from tests.support.containers import IMAGE, podman


@pytest.fixture(scope="session")
def host_files(bubblewrap):
    return SandboxSettings()


@pytest.fixture(scope="session")
def unpacked_image(bubblewrap, container, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("image") / "root", podman("create", IMAGE, "true")
    folder.mkdir()
    subprocess.run(["sh", "-c", 'podman export "$1" | tar -x -C "$2"; podman rm "$1"', "sh", name, folder], check=True)
    yield SandboxSettings(image=str(folder))
    shutil.rmtree(folder)


@pytest.fixture(
    params=["host_files", *(pytest.param(n, marks=pytest.mark.ci) for n in ("unpacked_image", "container"))]
)
def settings(request):
    return dataclasses.replace(request.getfixturevalue(request.param), memory_mb=128, disk_mb=8, processes=16)


@pytest.fixture
async def sandbox(settings):
    async with make_sandbox(settings, "/root/workspace") as running:
        yield running
