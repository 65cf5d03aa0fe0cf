import asyncio
import subprocess
import sys

import pytest

from hs_jax.acting.sandbox.doctor import require_sandbox
from hs_jax.acting.sandbox.factory import image_digest, make_sandbox
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.settings import SandboxSettings
from tests.support.agents import write_tiny_agent
from tests.support.containers import shell
from tests.support.scripted import call, observations, play
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("bubblewrap")


async def test_there_are_no_further_user_namespaces_and_few_files_of_the_host():
    async with make_sandbox(SandboxSettings(), "/w") as sandbox:
        assert await shell(sandbox, "unshare -U true || touch /dev/x || ls /etc/shadow || echo refused") == "refused"


def test_it_works_for_a_user_who_is_not_root():
    program = """
import asyncio, concurrent.futures.thread, os
from hs_jax.acting.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.core.settings import SandboxSettings
if os.geteuid() == 0:
    os.setgroups([]), os.setgid(4321), os.setuid(4321)
async def main():
    async with BubblewrapSandbox(SandboxSettings(), "/root/workspace") as sandbox:
        print((await sandbox.run(["sh", "-c", "echo ok > f; cat f /proc/self/uid_map"], seconds=30)).stdout.decode())
asyncio.run(main())
"""
    words = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert words[:2] == ["ok", "0"]


@pytest.mark.parametrize(("kind", "package"), [("bubblewrap",) * 2, ("podman",) * 2, ("docker", "docker.io")])
async def test_without_its_program_nothing_runs_and_the_fix_is_named(tmp_path, monkeypatch, kind, package):
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = SandboxSettings(kind=kind, image="" if kind == "bubblewrap" else "any")
    with pytest.raises(SandboxError, match="not installed"):
        await make_sandbox(settings, "/w").__aenter__()
    with pytest.raises(UserError, match=f"apt-get install {package}"):
        await require_sandbox(settings)


@pytest.mark.parametrize("meant_for_a_container", [{"runtime": "runsc"}, {"image": "debian:12"}])
async def test_it_does_not_stand_in_for_a_container(meant_for_a_container):
    with pytest.raises(UserError, match="kind to podman or docker"):
        await require_sandbox(SandboxSettings(**meant_for_a_container))


async def test_a_task_cannot_choose_a_folder_of_the_host_as_its_image(tiny_model, tmp_path):
    task = write_task(tmp_path / "task", other={"data_entry.json": '{"user_query": "Go.", "sandbox_image": "/"}'})
    episode = await play(tiny_model, task, ["Done."])
    assert (episode.reward, "A task names the image /" in episode.error) == (None, True)


def test_an_unpacked_image_is_known_by_its_contents(tmp_path):
    def digest(name, content):
        (tmp_path / name / "usr").mkdir(parents=True)
        (tmp_path / name / "usr" / "tool").write_text(content)
        return image_digest(SandboxSettings(image=str(tmp_path / name)))

    assert digest("first", "1") == digest("copy", "1") != digest("changed", "2")


async def test_on_the_hosts_network_each_proxy_has_its_own_port_and_needs_its_key(tiny_model, tmp_path):
    agent, task = write_tiny_agent(tmp_path), write_task(tmp_path / "task")
    ask = "import os, urllib.request as r; r.urlopen(os.environ['URL'] + '/mcp', b'{}')"
    script = [call("bash", cmd=f'echo $URL $KEY; python3 -c "{ask}"'), "Done."]
    episodes = await asyncio.gather(*(play(tiny_model, task, script, agent, {"sandbox.network": True}) for _ in "ab"))
    first, second = (observations(episode)[0] for episode in episodes)
    assert len({*first.split()[:2], *second.split()[:2]}) == 4
    assert "401" in first.splitlines()[-1]
