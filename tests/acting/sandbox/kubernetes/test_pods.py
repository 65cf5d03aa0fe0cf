"""Pods on a real API server and a real kubelet, with only the rights of `launch/kubernetes.yaml`."""

import asyncio
import dataclasses
import json
import subprocess

import pytest
import yaml

from hs_jax.acting.rollout import pool
from hs_jax.acting.sandbox.doctor import examine
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.sandbox.kubernetes import pod
from hs_jax.core.errors import SandboxError
from hs_jax.core.protocols import LimitReachedError
from hs_jax.core.trajectory.episode import Status
from tests.acting.sandbox.test_contract import program_with
from tests.support import agents
from tests.support.containers import IMAGE, overrides_for, podman, shell
from tests.support.harbor import write_harbor_task
from tests.support.kube import until
from tests.support.models import write_model
from tests.support.processes import processes_with, unique_seconds
from tests.support.scripted import ScriptedEngine, bash, call, episode_spec, observations, play
from tests.support.tasks import write_task

pytestmark = pytest.mark.ci


@pytest.fixture
def settings(cluster):
    yield cluster.settings
    until(lambda: not cluster.living_pods())


async def test_a_pod_is_confined_and_the_doctor_tries_its_network(cluster, settings):
    async with make_sandbox(settings, "/root/workspace") as sandbox:
        (made,), (policy,) = cluster.living_pods(), cluster.list("networkpolicies")
        assert await shell(sandbox, "ls /var/run/secrets; env | grep KUBE; touch /x || echo closed") == "closed"
        many = "import threading as t\nt.stack_size(1 << 18)\nfor _ in range(600): t.Timer(60, print).start()"
        with pytest.raises(LimitReachedError, match="process_limit"):
            await sandbox.run(["python3", "-c", many], seconds=30)
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= made["metadata"]["labels"].items()
    assert (policy["spec"].keys(), len(policy["spec"]["policyTypes"])) == ({"podSelector", "policyTypes"}, 2)
    assert made["spec"]["activeDeadlineSeconds"] and {"cpu", "memory"} < {
        *made["spec"]["containers"][0]["resources"]["limits"]
    }

    async def problems(**changes):
        return [f.detail for f in await examine(dataclasses.replace(settings, **changes)) if f.fix and f.required]

    assert await problems() == []  # Nothing enforces the policy here. That address just leads nowhere, until it leaks.
    assert "you may not create pods" in (await problems(namespace="default"))[0]
    cluster.tell("leak")
    assert "a pod reached the API server" in (await problems())[0]
    cluster.tell("seal")


async def test_a_harbor_task_is_built_pushed_and_solved_by_an_agent_with_a_key(cluster, settings, tiny_model, tmp_path):
    task = write_harbor_task(tmp_path / "suite/task", dockerfile="WORKDIR /tmp\nUSER nobody")
    script = [call("bash", cmd="echo 42 > answer.txt; id -un; echo ${#KEY}"), "Done."]
    episode = await play(tiny_model, task, script, agents.write_tiny_agent(tmp_path), overrides_for(settings))
    assert (episode.status, episode.reward, observations(episode)) == ("completed", 1, ["nobody\n32"]), episode.error


async def test_a_named_image_gives_its_user_folder_and_variables(cluster, settings, tiny_model, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {IMAGE}\nUSER nobody\nWORKDIR /tmp\nENV A=image")
    name = cluster.push(built := podman("build", "--quiet", str(tmp_path)), "named")
    podman("rmi", built)
    files = {"task.toml": f'[environment]\ndocker_image = "{name}"\nmemory_mb = 32'}
    task, script = write_harbor_task(tmp_path / "suite/task", files=files), [bash("echo $(id -un) $PWD $A"), "Done."]
    episode = await play(tiny_model, task, script, overrides=overrides_for(settings))
    assert "nobody /tmp image" in observations(episode)[0]


async def test_running_out_of_memory_is_scored(cluster, settings, tiny_model, tmp_path):
    """Files are held in memory, so the kernel finds no larger process to kill than the supervisor."""
    little = {"memory": "100Mi"}
    small = {"containers": [{"name": "sandbox", "resources": {"limits": little}}]}
    (tmp_path / "pod.yaml").write_text(
        json.dumps({"spec": yaml.safe_load(cluster.pod_file.read_text())["spec"] | small})
    )
    overrides = overrides_for(settings) | {"sandbox.pod": str(tmp_path / "pod.yaml")}
    script = [bash("head -c 200M /dev/zero > big")]
    episode = await play(tiny_model, write_task(tmp_path / "suite/task"), script, overrides=overrides)
    assert (episode.status, episode.reward) == (Status.MEMORY_LIMIT, 0), episode.error


def evict(cluster, name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"--raw=/api/v1/namespaces/hs-jax/pods/{name}/eviction"
    cluster.kubectl("create", path, "--filename=-", stdin=json.dumps(eviction))


HARMS = {
    "evicted": evict,
    "was deleted": lambda cluster, name: cluster.kubectl("delete", "pod", name, "--wait=false"),
    "connection": lambda cluster, _: cluster.tell("cut"),
}


@pytest.mark.parametrize("harm", HARMS)
async def test_an_episode_that_loses_its_pod_runs_again(cluster, settings, tiny_model, tmp_path, harm):
    spec = episode_spec(tiny_model, write_task(tmp_path / "suite/task"), overrides=overrides_for(settings))
    engine = ScriptedEngine(
        tiny_model, [bash(f"sleep {(mark := unique_seconds())}"), bash("echo 42 > answer.txt"), "."]
    )
    running = asyncio.create_task(pool.RetryingPool(pool.LocalPool(engine)).run(spec))
    await asyncio.to_thread(until, lambda: processes_with(mark))
    HARMS[harm](cluster, cluster.living_pods()[0]["metadata"]["name"])
    episode = await running
    assert (episode.reward, len(episode.calls), harm in episode.error) == (1, 2, True), episode.error


@pytest.mark.full
async def test_an_image_that_will_not_pull_is_tried_again_and_left_unscored(
    cluster, settings, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(pool, "RETRY_PAUSES", (0,))
    task = write_harbor_task(tmp_path / "suite/task", image=f"{cluster.registry}/absent")
    spec = episode_spec(tiny_model, task, overrides=overrides_for(settings))
    episode = await pool.RetryingPool(pool.LocalPool(ScriptedEngine(tiny_model, []))).run(spec)
    assert (episode.status, episode.reward) == (Status.SANDBOX_ERROR, None)
    assert "ran again 1 time" in episode.error and "ErrImagePull" in episode.error


@pytest.mark.full
async def test_a_full_quota_makes_a_pod_wait_and_then_fail(cluster, settings, monkeypatch):
    async def use():
        async with make_sandbox(settings, "/w") as sandbox:
            return await shell(sandbox, "echo ran")

    cluster.kubectl("create", "quota", "one", "--hard=pods=1")
    try:
        until(lambda: cluster.list("quota")[0]["status"].get("used") == {"pods": "0"})
        assert await asyncio.gather(use(), use()) == ["ran", "ran"]
        async with make_sandbox(settings, "/w"):
            monkeypatch.setattr(pod, "QUOTA_SECONDS", 0)
            with pytest.raises(SandboxError, match="exceeded quota"):
                await use()
    finally:
        cluster.kubectl("delete", "quota", "one")


def test_a_process_that_ends_deletes_its_job(cluster, settings):
    body = "async def main():\n    async with make_sandbox(settings, '/w'): pass"
    before = cluster.kubectl("get", "jobs", "--output=name")
    subprocess.run(program_with(settings, body), check=True)
    assert cluster.kubectl("get", "jobs", "--output=name") == before


def test_the_cluster_deletes_the_pods_of_a_killed_trainer(cluster, settings):
    body = """
from hs_jax.acting.sandbox.kubernetes import keeper, manifests
keeper.LEASE_SECONDS = 6
manifests.name_run("my run")
async def main():
    async with make_sandbox(settings, "/w"):
        await asyncio.sleep(8)
        print(flush=True)
        await asyncio.sleep(600)
"""

    def left():
        return cluster.kubectl("get", "pods,jobs", "--selector=hs-jax/run=my-run", "--output=name").split()

    with subprocess.Popen(program_with(settings, body), stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        outlived_the_first_lease = left()
        trainer.kill()
    assert len(outlived_the_first_lease) == 2
    until(lambda: not left())


@pytest.mark.full
@pytest.mark.parametrize("agent", ["pi", "codex", "claude-code"])
async def test_an_agent_cli_is_sent_to_its_pod(cluster, settings, tmp_path, agent):
    def solve(prompt):
        return "Done." if "SAVED 2" in prompt else agents.shell(agent, "echo 42 > answer.txt; echo SAVED $((1 + 1))")

    agents.require(agent)
    task = write_harbor_task(tmp_path / "suite/task", image=cluster.image)
    model = write_model(tmp_path / "model", max_position_embeddings=262_144)
    episode = await play(model, task, solve, agent, overrides_for(settings) | {"rollout.max_prompt_tokens": 200_000})
    assert (episode.status, episode.reward, episode.error) == (Status.COMPLETED, 1, "")
