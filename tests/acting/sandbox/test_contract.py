"""What every kind of sandbox promises."""

import asyncio
import contextlib
import dataclasses
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.sandbox.files import read_file, write_file
from hs_jax.acting.sandbox.supervised import MAX_CONNECTIONS
from hs_jax.acting.sandbox.supervisor.wire import KEPT_BYTES
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import LimitReachedError
from hs_jax.core.trajectory.episode import Status
from tests.support.agents import write_tiny_agent
from tests.support.containers import containers_with, overrides_for, shell
from tests.support.processes import children, count_descriptors, processes_with, unique_seconds, wait_until
from tests.support.scripted import call, play
from tests.support.tasks import write_task

HOG = "python3 -c 'import time; x = b\"x\" * (60 << 20); time.sleep(30)'"


def program_with(settings, body):
    start = "import asyncio, os, sys\nfrom hs_jax.acting.sandbox.factory import make_sandbox\n"
    start += f"from hs_jax.core.settings import SandboxSettings\nsettings = {settings!r}\n"
    return [sys.executable, "-c", f"{start}{body}\nasyncio.run(main())"]


# Commands


async def test_a_command_has_its_input_folder_variables_outputs_and_code(sandbox):
    data = b"\x10\x11" + random.Random(0).randbytes(3 << 20)  # It starts with the keys that detach from a container.
    script = 'cat; echo "$PWD $A $HOME" >&2; exit 3'
    result = await sandbox.run(["sh", "-c", script], seconds=30, stdin=data, cwd="/tmp", env={"A": "ü"})
    assert (result.exit_code, result.stdout == data, result.stderr) == (3, True, "/tmp ü /root\n".encode())
    assert await shell(sandbox, "pwd; cat; cp /bin/echo . && ./echo runs") == "/root/workspace\nruns"


async def test_a_command_that_cannot_start_says_why(sandbox):
    for argv, reason in [(["nowhere"], b"No such file"), (["echo", "x" * (20 << 20)], b"too long")]:
        result = await sandbox.run(argv, seconds=30)
        assert (result.exit_code, reason in result.stderr) == (126, True)


async def test_commands_overlap(sandbox):
    await shell(sandbox, "mkfifo pipe")
    assert await asyncio.gather(shell(sandbox, "cat pipe"), shell(sandbox, "echo a >pipe; echo b")) == ["a", "b"]


async def test_a_file_name_stays_text(sandbox):
    for name in ["-n", "a b/ü;$(touch x)'\".txt", "line\nbreak"]:
        await write_file(sandbox, name, b"\xff\0data")
        assert await read_file(sandbox, name) == b"\xff\0data"
    assert await shell(sandbox, "find . -type f -printf x") == "xxx"


# Isolation


async def test_there_is_no_network_and_no_way_to_the_hosts_loopback(sandbox):
    assert await shell(sandbox, "tail -n +2 /proc/net/route") == ""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert await shell(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/{port} && echo reached || echo refused") == "refused"


@pytest.mark.ci
def test_the_network_is_there_only_when_asked_for(settings):
    body = """
import dataclasses, socket, subprocess
subprocess.run("ip link set lo up && ip address add 192.0.2.1/32 dev lo", shell=True, check=True)
async def main():
    with socket.create_server(("192.0.2.1", 0)) as server:
        for network in (False, True):
            async with make_sandbox(dataclasses.replace(settings, network=network), "/w") as sandbox:
                script = f"echo hello >/dev/tcp/192.0.2.1/{server.getsockname()[1]}"
                print((await sandbox.run(["bash", "-c", script], seconds=30)).exit_code)
        server.settimeout(30)
        print(server.accept()[0].recv(5).decode())
"""
    if os.geteuid() != 0:
        pytest.skip("only root can give the test a network of its own, with nothing in it but its listener")
    output = subprocess.check_output(["unshare", "--net", *program_with(settings, body)], text=True)
    assert output.split() == ["1", "0", "hello"]


async def test_the_hosts_environment_and_files_are_absent(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    monkeypatch.setenv("ftp_proxy", "hunter2")
    async with make_sandbox(settings, "/root/workspace") as sandbox:
        assert "hunter2" not in await shell(sandbox, "env; cat /proc/*/environ")
        assert await shell(sandbox, f"ls -d {tmp_path} {__file__} /home/*; ls -A ~") == "workspace"


async def test_commands_have_no_capabilities_and_cannot_write_the_system(sandbox):
    assert set((await shell(sandbox, "grep ^Cap /proc/self/status | cut -f2")).split()) == {"0" * 16}
    script = "for d in / /usr /etc /run /var/tmp /tmp /dev/shm; do touch $d/x && echo $d; done"
    assert await shell(sandbox, script) == "/tmp\n/dev/shm"


async def test_sandboxes_share_nothing(settings, sandbox):
    await shell(sandbox, "touch mine /tmp/mine /dev/shm/mine")
    async with make_sandbox(settings, "/root/workspace") as other:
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


async def test_a_mount_is_readable_and_read_only(settings, tmp_path):
    (folder := tmp_path / 'a, "b"').mkdir()
    folder.chmod(0o777)
    (folder / "a.txt").write_text("shared")
    async with make_sandbox(dataclasses.replace(settings, mounts=f"{folder}:/opt/data"), "/work") as sandbox:
        assert await shell(sandbox, "cat /opt/data/a.txt; touch /opt/data/b && echo written") == "shared"


async def test_a_command_cannot_end_the_supervisor(sandbox):
    await shell(sandbox, "kill -KILL 1; kill -TERM 1; kill -INT 1; kill -STOP 1; echo noise >/proc/1/fd/1")
    assert await shell(sandbox, "echo alive") == "alive"


# Agents


async def test_connections_inside_reach_the_hosts_listener_whole(sandbox):
    async def reverse(reader, writer):
        writer.write((await reader.readexactly(1 << 20))[::-1])
        writer.close()

    client = """
import os, socket
pairs = [(socket.create_connection(("127.0.0.1", 4000)), os.urandom(1 << 20)) for _ in range(4)]
for connection, data in pairs:
    connection.sendall(data)
print([connection.makefile("rb").read() == data[::-1] for connection, data in pairs])
"""
    async with await asyncio.start_server(reverse, sock=await sandbox.listen(4000)):
        assert (await sandbox.run(["python3", "-c", client], seconds=30)).stdout == b"[True, True, True, True]\n"


async def test_a_sandbox_holds_few_of_our_descriptors(sandbox):
    await sandbox.listen(4000)
    before = count_descriptors()
    client = """
import socket
connections = [socket.create_connection(("127.0.0.1", 4000)) for _ in range(100)]
connections[-1].recv(1)
import os, time
os.fork() or time.sleep(99)
"""
    assert (await sandbox.run(["python3", "-c", client], seconds=30)).exit_code == 0
    assert count_descriptors() - before == 2 * MAX_CONNECTIONS


async def test_an_agent_reaches_its_proxy_and_is_graded(settings, tiny_model, tmp_path):
    task, script = write_task(tmp_path / "task"), [call("bash", cmd="echo 42 > answer.txt"), "Done."]
    episode = await play(tiny_model, task, script, write_tiny_agent(tmp_path), overrides_for(settings))
    assert (episode.status, episode.reward, episode.error) == ("completed", 1, "")


# Limits


async def test_a_timeout_kills_the_command_and_its_background_child(sandbox):
    mark = unique_seconds()
    result = await sandbox.run(["sh", "-c", f"echo before; sleep {mark} & sleep {mark}"], seconds=1)
    assert (result.timed_out, result.stdout) == (True, b"before\n")
    wait_until(lambda: not processes_with(mark))


async def test_a_long_lived_process_runs_until_grading_and_no_longer(sandbox):
    mark = unique_seconds()
    await sandbox.run(["sh", "-c", f"setsid sleep {mark} &"], seconds=30)
    wait_until(lambda: processes_with(mark))
    await sandbox.stop_processes()
    assert not processes_with(mark)


async def test_endless_output_is_kept_in_bounded_memory(sandbox):
    result = await sandbox.run(["yes"], seconds=60)
    assert (result.clipped, result.timed_out, len(result.stdout)) == (True, False, 2 * KEPT_BYTES)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("head -c 20M /dev/zero > big", Status.DISK_LIMIT),
        (f"{HOG} & {HOG} & {HOG}", Status.MEMORY_LIMIT),
        ("for i in $(seq 24); do sleep 30 & done; wait", Status.PROCESS_LIMIT),
    ],
    ids=["disk", "memory", "processes"],
)
async def test_a_passed_limit_is_named_and_leaves_the_workspace_fit_for_grading(sandbox, script, status):
    with pytest.raises(LimitReachedError) as limit:
        await sandbox.run(["bash", "-c", f"echo kept > answer; {script}"], seconds=30)
    assert limit.value.status is status
    await sandbox.stop_processes()
    assert await shell(sandbox, "cp answer copy && cat copy") == "kept"


async def test_one_huge_allocation_fails_inside_the_command(sandbox):
    assert b"MemoryError" in (await sandbox.run(["python3", "-c", "b'x' * (300 << 20)"], seconds=30)).stderr


# Ending


async def test_a_cancel_at_any_moment_leaves_nothing(settings):
    async def episode(mark):
        async with make_sandbox(settings, f"/{mark}") as sandbox:
            await sandbox.run(["sleep", mark], seconds=None)

    for delay in (0, 0.002, 0.01, 0.03, 0.1, 0.25, None):
        mark, before = unique_seconds(), (children(), count_descriptors())
        task = asyncio.create_task(episode(mark))
        await (
            asyncio.to_thread(wait_until, lambda m=mark: processes_with(m)) if delay is None else asyncio.sleep(delay)
        )
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (processes_with(mark), processes_with(f"/{mark}"), containers_with(settings, mark)) == ([], [], [])
        assert children() <= before[0]
        assert count_descriptors() <= before[1]


async def test_it_ends_with_an_answer_still_unread(settings):
    mark = unique_seconds()
    async with asyncio.timeout(120), make_sandbox(settings, f"/{mark}") as sandbox:
        running = asyncio.create_task(sandbox.run(["true"], seconds=30))
        await asyncio.sleep(0)
        time.sleep(0.5)  # The answer arrives while the loop cannot read it.
    with pytest.raises(LimitReachedError):
        await running
    assert (processes_with(f"/{mark}"), containers_with(settings, mark)) == ([], [])


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_a_killed_trainer_takes_its_sandboxes_along(settings, tmp_path, moment):
    body = """
async def main():
    async with make_sandbox(settings, "/" + os.environ["MARK"]) as sandbox:
        await sandbox.run(["setsid", "-w", "sleep", os.environ["MARK"]], seconds=None)
"""
    mark = unique_seconds()
    with subprocess.Popen(program_with(settings, body), env=os.environ | {"MARK": mark, "TMPDIR": tmp_path}) as trainer:
        try:
            wait_until(lambda: processes_with(f"/{mark}" if moment == "starting" else mark))
        finally:
            trainer.kill()
    wait_until(lambda: not (processes_with(mark) or processes_with(f"/{mark}") or containers_with(settings, mark)))
    assert not any(tmp_path.iterdir())


async def test_a_sandbox_killed_from_outside_is_lost_and_removed(settings):
    mark = unique_seconds()
    async with make_sandbox(settings, f"/{mark}") as sandbox:
        for pid in processes_with(f"/{mark}"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with pytest.raises(LimitReachedError, match=Status.SANDBOX_LOST):
            await sandbox.run(["sleep", mark], seconds=30)
    wait_until(lambda: not (processes_with(mark) or processes_with(f"/{mark}") or containers_with(settings, mark)))
