import asyncio
import dataclasses
import json
import subprocess
import sys

import pytest

from hs_jax.acting.sandbox.doctor import require_sandbox
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.sandbox.inventory import take_inventory
from hs_jax.acting.sandbox.layout import ENVIRONMENT
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.jobs.setup.preflight import prepare_arena
from tests.support import agents
from tests.support.containers import IMAGE, overrides_for, podman, shell
from tests.support.models import write_model
from tests.support.processes import unique_seconds
from tests.support.scripted import bash, observations, play, settings_with
from tests.support.tasks import write_task

pytestmark = pytest.mark.ci


@pytest.fixture
def build(container, tmp_path):
    """Builds the tests' image with one more line, always under the same name."""
    name, built = f"localhost/hs-jax-test-{unique_seconds()}", []

    def build_with(line):
        (tmp_path / "Containerfile").write_text(f"FROM {IMAGE}\n{line}\n")
        built.append(podman("build", "--quiet", "--pull=never", f"--tag={name}", str(tmp_path)))
        return name

    yield build_with
    podman("rmi", *built)


def task_with(image, folder):
    return write_task(folder, other={"data_entry.json": json.dumps({"user_query": "Go.", "sandbox_image": image})})


def test_doctor_examines_the_container(container, capsys):
    assert main(["doctor", *(f"--config.{key}={value}" for key, value in overrides_for(container).items())]) == 0
    assert f"ok    image: {IMAGE} is " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": ""}, "set sandbox.image"),
        ({"image": "localhost/absent"}, "podman pull localhost/absent"),
        ({"image": "--help"}, "podman pull --help"),
        ({"runtime": "absent"}, "Check sandbox.runtime"),
    ],
)
async def test_a_mistake_is_named(container, change, message):
    with pytest.raises(UserError, match=message):
        await require_sandbox(dataclasses.replace(container, **change))


async def test_an_image_without_python_is_named(container, build):
    with pytest.raises(UserError, match="needs python3"):
        await require_sandbox(dataclasses.replace(container, image=build("ENV PATH=/nowhere")))


async def test_a_task_runs_in_its_own_image(container, build, tiny_model, tmp_path):
    task = task_with(build("ENV OWN=42"), tmp_path / "task")
    script = [bash("echo $OWN | tee answer.txt"), "Done."]
    episode = await play(tiny_model, task, script, overrides=overrides_for(container))
    assert (episode.reward, observations(episode)[0].strip()) == (1, "42")


@pytest.mark.parametrize("agent", ["claude-code", "pi"])
async def test_a_real_agent_solves_a_task(container, agent, tmp_path):
    agents.require(agent)
    (tmp_path / "model").mkdir()
    model = write_model(tmp_path / "model", max_position_embeddings=262_144)
    overrides = overrides_for(container) | {"rollout.max_response_tokens": 200_000, "rollout.max_new_tokens": 4096}
    script = [agents.shell(agent, "echo 42 > answer.txt"), "Done."]
    episode = await play(model, write_task(tmp_path / "task"), script, agent, overrides)
    assert (episode.status, episode.reward, episode.error) == ("completed", 1, "")


async def test_an_agent_keeps_the_path_of_the_image(container, build):
    async with make_sandbox(dataclasses.replace(container, image=build("ENV PATH=/own:/bin")), "/w") as sandbox:
        result = await sandbox.run(["printenv", "PATH"], seconds=30, env={"PATH": f"/agent:{ENVIRONMENT['PATH']}"})
    assert result.stdout == b"/agent:/own:/bin\n"


def test_a_run_keeps_its_image_and_the_next_notices_the_change(container, build, tmp_path):
    chosen = dataclasses.replace(container, image=build("ENV VERSION=1"))
    task = task_with(chosen.image, tmp_path / "task")

    def records():
        arena = prepare_arena(settings_with(overrides_for(chosen)), None, "tasks", str(task), "base")
        inventory = asyncio.run(take_inventory(chosen))
        return arena.fingerprints["sandbox.image"], arena.fingerprints[f"the image {chosen.image}"], inventory["image"]

    async def version():
        async with make_sandbox(chosen, "/w") as sandbox:
            return await shell(sandbox, "echo $VERSION")

    before = records()
    build("ENV VERSION=2")
    assert asyncio.run(version()) == "1"
    assert not set(records()) & set(before)
    assert asyncio.run(version()) == "2"


async def test_both_kinds_see_the_same_files_of_one_image(container, unpacked_image):
    seen = []
    for settings in (container, unpacked_image):
        async with make_sandbox(settings, "/root/workspace") as sandbox:
            seen.append(await shell(sandbox, "find /usr /etc/passwd -printf '%p %y %l\n' | sort; cksum /usr/bin/*"))
    assert "/usr/bin/python3" in seen[0]
    assert seen[0] == seen[1]


def test_it_needs_no_call_that_macos_lacks(container):
    program = f"""
import asyncio, os, platform, resource, select, socket
for name in ("memfd_create", "pipe2", "posix_fallocate", "O_TMPFILE", "sched_getaffinity", "pidfd_open"):
    vars(os).pop(name, None)
del select.epoll, socket.SOCK_SEQPACKET, socket.MSG_CMSG_CLOEXEC, socket.send_fds, resource.prlimit
import selectors
selectors.DefaultSelector = selectors.PollSelector
import hs_jax.acting.rollout.episode
from hs_jax.acting.sandbox.doctor import require_sandbox
from hs_jax.core.settings import SandboxSettings
asyncio.run(require_sandbox({container!r}))
platform.system = lambda: "Darwin"
asyncio.run(require_sandbox(SandboxSettings()))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith("bubblewrap needs Linux. Here, set sandbox.kind to podman")
