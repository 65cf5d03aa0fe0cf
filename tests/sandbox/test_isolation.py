import asyncio
import os
import subprocess
import sys

import pytest

from hs_jax.errors import SandboxError, ToolError, UserError
from hs_jax.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.sandbox.doctor import require_sandbox
from hs_jax.sandbox.files import read_file, write_file
from hs_jax.settings import SandboxSettings

pytestmark = pytest.mark.usefixtures("bubblewrap")


async def shell(sandbox, script):
    return (await sandbox.run(["bash", "-c", script], seconds=30)).stdout.decode().strip()


async def test_there_is_no_network_and_no_way_to_the_hosts_loopback(sandbox):
    assert await shell(sandbox, "tail -n +2 /proc/net/route") == ""
    async with await asyncio.start_server(lambda reader, writer: writer.close(), "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        assert await shell(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/{port} && echo reached || echo refused") == "refused"


async def test_the_hosts_environment_and_files_are_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    async with BubblewrapSandbox(SandboxSettings(), "/root/workspace") as sandbox:
        assert "hunter2" not in await shell(sandbox, "env; cat /proc/*/environ")
        assert await shell(sandbox, f"ls -d {tmp_path} {__file__} /home /etc/shadow; ls -A ~") == "workspace"


async def test_commands_have_no_capabilities_and_cannot_write_the_system(sandbox):
    assert set((await shell(sandbox, "grep ^Cap /proc/self/status | cut -f2")).split()) == {"0" * 16}
    assert await shell(sandbox, "for d in / /usr /etc /dev /tmp; do touch $d/x && echo $d; done") == "/tmp"
    assert await shell(sandbox, "unshare -U true || echo refused") == "refused"


async def test_sandboxes_share_nothing(sandbox):
    await shell(sandbox, "touch mine /tmp/mine /dev/shm/mine")
    async with BubblewrapSandbox(SandboxSettings(), "/root/workspace") as other:
        assert await shell(other, "find /root /tmp /dev/shm -name mine") == ""


async def test_no_path_or_symlink_leads_the_file_tools_out(sandbox, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("host")
    await shell(sandbox, f"ln -s {secret} link; ln -s {tmp_path} folder")
    paths = ["link", "folder/secret", str(secret), f"../../..{secret}", f"/proc/1/root{secret}"]
    for path in paths:
        with pytest.raises(ToolError):
            await read_file(sandbox, path)
    await asyncio.gather(*(write_file(sandbox, path, b"agent") for path in paths), return_exceptions=True)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(secret, "host")]


@pytest.mark.parametrize("name", ["-n", "a b/ü;$(touch x)'\".txt", "line\nbreak"])
async def test_a_file_name_stays_text(sandbox, name):
    await write_file(sandbox, name, b"\xff\0data")
    assert await read_file(sandbox, name) == b"\xff\0data"
    assert await shell(sandbox, "find . -type f -printf x") == "x"


async def test_a_mount_is_readable_and_read_only(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_text("shared")
    async with BubblewrapSandbox(SandboxSettings(mounts=f"{tmp_path}/data:/data"), "/work") as sandbox:
        assert await shell(sandbox, "cat /data/a.txt; touch /data/b && echo written") == "shared"


async def test_a_command_cannot_end_the_supervisor(sandbox):
    await shell(sandbox, "kill -KILL 1; kill -TERM 1; kill -INT 1; kill -STOP 1")
    assert await shell(sandbox, "echo alive") == "alive"


def test_it_works_for_a_user_who_is_not_root():
    program = """
import asyncio, concurrent.futures.thread, os
from hs_jax.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.settings import SandboxSettings
if os.geteuid() == 0:
    os.setgroups([]), os.setgid(4321), os.setuid(4321)
async def main():
    async with BubblewrapSandbox(SandboxSettings(), "/root/workspace") as sandbox:
        print((await sandbox.run(["sh", "-c", "echo ok > f; cat f /proc/self/uid_map"], seconds=30)).stdout.decode())
asyncio.run(main())
"""
    words = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert words[:2] == ["ok", "0"]


async def test_without_bubblewrap_nothing_runs_and_the_fix_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="not installed"):
        await BubblewrapSandbox(SandboxSettings(), "/w").__aenter__()
    with pytest.raises(UserError, match="apt-get install bubblewrap"):
        await require_sandbox(SandboxSettings())


async def test_sandboxes_leave_no_descriptors_open():
    async def cycle():
        async with BubblewrapSandbox(SandboxSettings(), "/w") as sandbox:
            await shell(sandbox, "sleep 100 & echo started")
        return len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    assert await cycle() >= await cycle()
