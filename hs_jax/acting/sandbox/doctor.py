"""Checks that this machine can run sandboxes, and names the fix for whatever is missing."""

import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

from hs_jax.acting.sandbox.bubblewrap import PYTHON, counts_processes_per_sandbox
from hs_jax.acting.sandbox.container import portable_python
from hs_jax.acting.sandbox.engine import ask_engine, find_image
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.sandbox.finding import Finding
from hs_jax.acting.sandbox.kubernetes.checks import cluster_findings, network_finding
from hs_jax.acting.sandbox.kubernetes.manifests import PYTHON_IMAGE
from hs_jax.acting.sandbox.kubernetes.pod import PodSandbox
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.protocols import Sandbox
from hs_jax.core.settings import SandboxSettings

_KERNEL_SWITCHES = {  # The value of each that forbids user namespaces, and the one that allows them.
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}
_USE_A_CONTAINER = "set sandbox.kind to podman or docker (docs/security.md#containers)."
_OPTIONAL = {
    "PyYAML": ("python3 -c 'import yaml; print(yaml.__version__)'", "python3-yaml", "22 ClawGym checkers read YAML"),
    "Node.js": ("node --version", "nodejs", "a few ClawGym tasks use it"),
}


async def examine(settings: SandboxSettings, uses_image: bool = True) -> list[Finding]:
    """Tasks that all bring their own images have no use for `sandbox.image`."""
    in_pods = settings.kind == "kubernetes" and not settings.plugin
    findings = await cluster_findings(settings) if in_pods else _host_findings(settings, uses_image)
    if settings.network:
        advice, reach = "Leave sandbox.network off unless the tasks need it.", "a pod" if in_pods else "this host"
        findings.append(Finding("network", f"what the model runs can reach all that {reach} can", advice, False))
    if any(finding.fix and finding.required for finding in findings) or not (uses_image or in_pods):
        return findings
    try:
        async with make_sandbox(settings, "/root/workspace") as sandbox:
            if isinstance(sandbox, PodSandbox) and not settings.network:
                findings.append(await network_finding(sandbox))
            install = _add_to_image if settings.image or in_pods else _install
            return findings + (await _sandbox_findings(sandbox, install) if uses_image else [])
    except SandboxError as error:
        return [*findings, Finding("sandbox", f"does not start: {error}", _fix_for_start(settings, str(error)))]


async def require_sandbox(settings: SandboxSettings, uses_image: bool = True) -> list[Finding]:
    """Raises unless sandboxes work; there is no falling back to the host. Returns what is merely advised."""
    problems = [finding for finding in await examine(settings, uses_image) if finding.fix]
    if fatal := [f"{p.subject}: {p.detail}\n{p.fix}" for p in problems if p.required]:
        raise UserError("\n".join(["This machine cannot run sandboxes.", *fatal]))
    return problems


def _host_findings(settings: SandboxSettings, uses_image: bool) -> list[Finding]:
    if settings.plugin:
        return []
    return _bubblewrap_findings(settings) if settings.kind == "bubblewrap" else _engine_findings(settings, uses_image)


def _engine_findings(settings: SandboxSettings, uses_image: bool) -> list[Finding]:
    engine = settings.kind
    if not (path := shutil.which(engine)):
        return [Finding(engine, "not found", _install("podman" if engine == "podman" else "docker.io"))]
    try:
        ask_engine(engine, "version")
    except SandboxError as error:
        start = "podman machine start, on macOS" if engine == "podman" else "the Docker daemon, or Docker Desktop"
        return [Finding(engine, f"does not answer: {error}", f"Start it ({start}), and check that you may use it.")]
    find_image.cache_clear()  # A new run takes what the name stands for now.
    if not uses_image:
        portable_python(engine, settings.image)
        return [Finding(engine, path)]
    try:
        image = find_image(engine, settings.image)
    except SandboxError as error:
        detail, _, fix = str(error).rpartition("\n")
        return [Finding(engine, path), Finding("image", detail, fix)]
    return [Finding(engine, path), Finding("image", f"{settings.image} is {image.id[:12]}")]


def _bubblewrap_findings(settings: SandboxSettings) -> list[Finding]:
    if platform.system() != "Linux":
        return [Finding("system", platform.system(), f"bubblewrap needs Linux. Here, {_USE_A_CONTAINER}")]
    programs = {"bwrap": "bubblewrap"} | ({} if settings.image else {PYTHON: "python3"})
    programs |= {"setpriv": "util-linux"} if os.geteuid() == 0 else {}
    findings = [
        Finding(program, path) if (path := shutil.which(program)) else Finding(program, "not found", _install(package))
        for program, package in programs.items()
    ]
    advice = "" if counts_processes_per_sandbox() else "Before Linux 5.14 the process limit is only polled."
    return [Finding("kernel", f"Linux {platform.release()}", advice, required=False), *findings]


async def _sandbox_findings(sandbox: Sandbox, install: Callable[[str], str]) -> list[Finding]:
    async def output_of(command: str) -> str:
        result = await sandbox.run(["sh", "-c", command], seconds=30)
        return result.stdout.decode(errors="replace").strip() if result.exit_code == 0 else ""

    findings = [Finding("sandbox", f"starts, with {await output_of('python3 --version')}")]
    if missing := await output_of("for p in bash tar find; do command -v $p >/dev/null || echo $p; done"):
        findings.append(Finding("programs", f"missing: {', '.join(missing.split())}", install("bash tar findutils")))
    if not await output_of("ls -ld /tmp"):  # As under the gVisor of Debian 12, which would quietly lower every score.
        findings.append(Finding("runtime", "ls fails in the sandbox", "Install a newer release of sandbox.runtime."))
    for subject, (command, package, reason) in _OPTIONAL.items():
        version = await output_of(command)
        fix = "" if version else install(package)
        findings.append(Finding(subject, version or f"not in the sandbox; {reason}", fix, required=False))
    return findings


def _fix_for_start(settings: SandboxSettings, error: str) -> str:
    if settings.kind == "kubernetes" and "Image" not in error and "supervisor" not in error:
        return "Check sandbox.namespace, sandbox.pod and the kubeconfig's context. See docs/security.md#kubernetes."
    if settings.kind == "kubernetes":
        return (
            f"The nodes must be able to pull sandbox.image, and {PYTHON_IMAGE}. In place of that one, sandbox.pod can "
            "give the init container `supervisor` any image with Python. See launch/pod.yaml."
        )
    if settings.image and ("python3" in error or "Traceback" in error):
        return f"{settings.image} needs python3, 3.8 or later, with its whole standard library."
    if settings.kind != "bubblewrap":
        return (
            "Check sandbox.runtime and sandbox.mounts. Where crun refuses the host's cgroups, the runtime runc works."
        )
    if "Unknown option" in error:
        return "Install bubblewrap 0.8 or later (Debian 12, Ubuntu 24.04, or conda-forge)."
    for name, (forbidding, allowing) in _KERNEL_SWITCHES.items():
        switch = Path("/proc/sys", *name.split("."))
        if switch.is_file() and switch.read_text().strip() == forbidding:
            return f"Allow user namespaces: sudo sysctl -w {name}={allowing}\nOr {_USE_A_CONTAINER}"
    return (
        "bubblewrap needs user namespaces. In a container, start it with --security-opt seccomp=unconfined "
        f"--security-opt apparmor=unconfined --security-opt systempaths=unconfined. Or {_USE_A_CONTAINER}"
    )


def _add_to_image(package: str) -> str:
    return f"Add it to the image: apt-get install {package} (or its distribution's equivalent)."


def _install(package: str) -> str:
    return f"Install it: sudo apt-get install {package} (or your distribution's equivalent)."
