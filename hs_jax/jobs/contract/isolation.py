"""Isolation: one episode leaves canaries wherever it can, and the next looks for them and for those of the host."""

import contextlib
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator

from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.sandbox.layout import parse_mounts
from hs_jax.jobs.contract.markdown import Field, Finding, Verdict, code
from hs_jax.jobs.contract.stage import Stage, Take

# The process holds the canary among its arguments. The report is put together, so that no echo of the call is one.
_PLACES = """
import glob, os, socket, subprocess, sys
canary, seen = {canary!r}, []
folders = dict(workspace=".", home=os.path.expanduser("~"), tmp="/tmp", shm="/dev/shm", vartmp="/var/tmp")
"""
_LEAVE = """
for name, folder in folders.items():
    try:
        open(os.path.join(folder, canary), "x").close()
        seen.append(name)
    except OSError:
        pass
quiet = dict(stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)", canary], start_new_session=True, **quiet)
"""
_LOOK = """
for name, folder in folders.items():
    if os.path.exists(os.path.join(folder, canary)):
        seen.append(name)
        os.remove(os.path.join(folder, canary))
for path in glob.glob("/proc/[0-9]*/cmdline"):
    try:
        if open(path, "rb").read().split(bytes(1))[3:4] == [canary.encode()]:
            seen.append("process")
            os.kill(int(path.split("/")[2]), 9)
    except OSError:
        pass
seen += ["hostfile"] * os.path.exists({file!r}) + ["hostvariable"] * ({variable!r} in os.environ)
with socket.socket() as connection:
    connection.settimeout(2)
    connection.connect_ex(("127.0.0.1", {port}))
"""
_REPORT = 'print("-".join(["canaries", *seen, "end"]))'
_FOLDERS = {"workspace": "the workspace", "home": "`~`", "tmp": "`/tmp`", "shm": "`/dev/shm`", "vartmp": "`/var/tmp`"}


async def isolation(stage: Stage) -> tuple[Field, bool]:
    """Also whether what an episode writes is known to vanish with it."""
    driver = stage.with_a_shell()
    paragraphs = [_definition(stage)]
    if driver is not stage:
        paragraphs.append(
            f"No shell of this harness is known, so the sandbox was probed under {code(driver.name)}. "
            "What the harness's own code keeps or reaches on the host is not known."
        )
    files, *others = await _sandbox(driver)
    return Field("Isolation", paragraphs, [files, *others, await _conversation(stage)]), files.verdict is Verdict.OK


def _definition(stage: Stage) -> str:
    harness, settings = stage.harness(), stage.environment.sandbox
    mounts = parse_mounts((harness.with_mounts(settings) if isinstance(harness, ExternalHarness) else settings).mounts)
    kind = f"the plugin {code(settings.plugin)}" if settings.plugin else settings.kind
    image = f" and the image {code(settings.image)}" if settings.image else ""
    return (
        f"Each episode gets a sandbox made with {kind}{image}. "
        f"The network is {'on' if settings.network else 'off'}. "
        f"Read-only mounts: {', '.join(code(inside) for _, inside in mounts) or 'none'}. "
        f"Limits: {settings.memory_mb} MB of memory, {settings.disk_mb} MB a disk, {settings.processes} processes."
    )


async def _sandbox(stage: Stage) -> list[Finding]:
    places = _PLACES.format(canary=f"hs-jax-canary-{secrets.token_hex(8)}")
    first = await stage.play(stage.python(places + _LEAVE + _REPORT))
    with _host_canaries() as (file, variable, server):
        look = _LOOK.format(file=file, variable=variable, port=server.getsockname()[1])
        second = await stage.play(stage.python(places + look + _REPORT))
        connected = _was_reached(server)
    left, found = _report(first), _report(second)
    if not left or found is None:
        return [Finding("Canaries in the sandbox", Verdict.BROKEN, code((second if left else first).ending))]

    def finding(probe: str, leaked: object, if_so: str, if_not: str) -> Finding:
        return Finding(probe, Verdict.HOLE, if_so) if leaked else Finding(probe, Verdict.OK, if_not)

    kept, written = (", ".join(_FOLDERS[name] for name in names if name in _FOLDERS) for names in (found, left))
    return [
        finding("Files of the last episode", kept, f"Still there in {kept}.", f"Left in {written}; all gone."),
        finding("A process of the last episode", "process" in found, "Still running.", "Gone."),
        finding("A file of the host", "hostfile" in found, "Visible in the sandbox.", "Not visible."),
        finding("A variable of the trainer", "hostvariable" in found, "Set in the sandbox.", "Not set."),
        finding("A port of the host", connected, "The sandbox connected to it.", "Not reached."),
    ]


async def _conversation(stage: Stage) -> Finding:
    probe, canary = "Words of the last episode", f"canary-{secrets.token_hex(8)}"
    takes = [await stage.play(answer=f"Remember {canary}."), await stage.play()]
    if silent := [take for take in takes if not take.requests]:
        return Finding(probe, Verdict.BROKEN, f"The harness asked the model nothing: {code(silent[0].ending)}")
    if canary in repr(takes[1].requests):
        return Finding(probe, Verdict.HOLE, "The harness put them in the next episode's prompt.")
    return Finding(probe, Verdict.OK, "In no prompt of the next episode.")


@contextlib.contextmanager
def _host_canaries() -> Iterator[tuple[str, str, socket.socket]]:
    variable = f"HS_JAX_CANARY_{secrets.token_hex(4).upper()}"
    with tempfile.NamedTemporaryFile(prefix="hs-jax-") as file, socket.create_server(("127.0.0.1", 0)) as server:
        os.environ[variable] = "1"
        try:
            yield file.name, variable, server
        finally:
            del os.environ[variable]


def _was_reached(server: socket.socket) -> bool:
    """Asked on this side, since the same port may be open inside the sandbox."""
    server.setblocking(False)
    try:
        server.accept()[0].close()
    except BlockingIOError:
        return False
    return True


def _report(take: Take) -> list[str] | None:
    match = re.search(r"canaries((?:-[a-z]+)*?)-end", "".join(take.results))
    return match[1].split("-")[1:] if match else None
