"""The image that tests/acting/sandbox/make_image.sh makes, and short ways to use sandboxes of any kind."""

import dataclasses
import subprocess

IMAGE = "localhost/hs-jax-test"


def podman(*arguments):
    return subprocess.run(["podman", *arguments], capture_output=True, text=True, check=True).stdout.strip()


def containers_with(settings, word):
    """Running or not."""
    listed = podman("ps", "--all", "--no-trunc", "--format={{.Command}}") if settings.kind == "podman" else ""
    return [line for line in listed.splitlines() if word in line]


def overrides_for(settings):
    return {f"sandbox.{key}": value for key, value in dataclasses.asdict(settings).items()}


async def shell(sandbox, script):
    return (await sandbox.run(["bash", "-c", script], seconds=30)).stdout.decode().strip()
