"""Training on tasks with their own images, and in pods."""

import json
import random
import subprocess
import time

import pytest
import yaml

import hs_jax
from hs_jax.acting.rollout.episode import EpisodeSpec
from hs_jax.acting.rollout.failures import RAN_AGAIN
from hs_jax.acting.sandbox import images
from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.episode import Status
from hs_jax.jobs.training.monitor.diagnosis import FailureWatch
from tests.jobs.training.test_agents import check_one_exact_step
from tests.support.agents import require, write_tiny_agent
from tests.support.containers import overrides_for
from tests.support.harbor import write_harbor_task
from tests.support.kube import until
from tests.support.runs import BRIEF, HS_JAX, flags, metrics, short_run, using_devices

# A random model solves nothing, so the tests toss a coin. They still run in the container, and give the only reward.
COIN = {"tests/test.sh": "#!/bin/bash\necho 0.$RANDOM > /logs/verifier/reward.txt\n"}


@pytest.mark.ci
@pytest.mark.parametrize("agent", ["tiny", pytest.param("pi", marks=pytest.mark.full)])
def test_a_step_through_a_white_box_harness_and_an_agent(tiny_model, container, tmp_path, agent):
    require(*{agent} - {"tiny"})
    for name in "ab":
        write_harbor_task(tmp_path / "suite" / name, files=COIN)
    harnesses = ["S0T0O0C0W0", write_tiny_agent(tmp_path) if agent == "tiny" else agent]
    changes = {"harnesses.train": ",".join(harnesses), "schedule.kind": "even", "train.steps": 1, "tasks.grader": ""}
    changes |= overrides_for(container) | {"sandbox.image": ""} | BRIEF
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("base", short_run(tiny_model, tmp_path / "suite", changes)), tmp_path / "run")
    row = check_one_exact_step(tmp_path / "run", tiny_model)
    assert {name: figures["episodes"] for name, figures in row["harnesses"].items()} == dict.fromkeys(harnesses, 2)


@pytest.mark.ci
def test_images_are_prepared_a_step_ahead_and_a_failed_one_is_left_out(tiny_model, container, tmp_path, monkeypatch):
    started, prepare = [], images._prepare

    def noting_the_steps_done(job):
        started.append(len(metrics(tmp_path / "run")))
        return prepare(job)

    monkeypatch.setattr(images, "_prepare", noting_the_steps_done)
    write_harbor_task(tmp_path / "suite" / "bad", files=COIN, dockerfile="COPY absent /")
    for seconds in "789":  # So that each has a recipe of its own.
        write_harbor_task(tmp_path / "suite" / seconds, f"build_timeout_sec = {seconds}", COIN)
    changes = overrides_for(container) | BRIEF | {"tasks.grader": "", "schedule.repeats": 1}
    with using_devices(1):
        hs_jax.train(hs_jax.load_config("base", short_run(tiny_model, tmp_path / "suite", changes)), tmp_path / "run")
    assert started == [0] * 4
    assert sum(row["episodes_failed"] for row in metrics(tmp_path / "run")) == 2
    assert {e.task for e in hs_jax.read_episodes(tmp_path / "run") if e.reward is None} == {"suite/bad"}


def test_a_step_without_images_stops_a_run_only_at_its_start_or_when_it_keeps_happening():
    spec = EpisodeSpec("task", "harness", 1, 0, 0, None)
    failed, watch = [spec.ended(Status.SANDBOX_ERROR, error=images.IMAGE_FAILED)], FailureWatch()
    watch.check(5, failed)
    watch.check(6, failed)
    for stopping, step in ((watch, 7), (FailureWatch(), 1)):
        with pytest.raises(UserError, match="image failed"):
            stopping.check(step, failed)


@pytest.mark.full
def test_512_pods_with_some_deleted_and_the_trainer_killed(tiny_model, cluster, tmp_path):
    few = {"containers": [{"name": "sandbox", "resources": {"requests": {"cpu": "5m", "memory": "32Mi"}}}]}
    (tmp_path / "pod.yaml").write_text(json.dumps({"spec": yaml.safe_load(cluster.pod_file.read_text())["spec"] | few}))
    changes = {"train.steps": 4, "train.tasks_per_step": 16, "rollout.group_size": 8, "rollout.concurrency": 128}
    changes |= overrides_for(cluster.settings) | BRIEF | {"sandbox.pod": tmp_path / "pod.yaml", "engine.max_batch": 16}
    run, chance, started = tmp_path / "run", random.Random(0), time.monotonic()
    command = [*HS_JAX, "train", f"--workdir={run}", *flags(short_run(tiny_model, "builtin:train:copy", changes))]
    counts, deleted = [], []

    def train(kill_when):
        with subprocess.Popen(command) as trainer:
            try:
                while trainer.poll() is None and not kill_when():
                    time.sleep(3)
                    counts.append(len(pods := cluster.living_pods()))
                    if len(pods) > 32:  # With fewer, one episode could be hit every time.
                        deleted.append(chance.choice(pods)["metadata"]["name"])
                        cluster.kubectl("delete", "pod", deleted[-1], "--wait=false", "--ignore-not-found")
            finally:
                trainer.kill()
        return trainer.returncode

    assert train(kill_when=lambda: (run / "metrics.jsonl").exists() and metrics(run) and counts[-1] > 100) == -9
    orphans = len(cluster.living_pods())
    until(lambda: not cluster.list("pods"), seconds=600)
    assert train(kill_when=lambda: False) == 0
    until(lambda: not cluster.list("pods,jobs"))
    episodes = list(hs_jax.read_episodes(run))
    again = sum(RAN_AGAIN in episode.error for episode in episodes)
    print(f"{max(counts)=} {len(deleted)=} {again=} {orphans=} seconds={time.monotonic() - started:.0f}")
    assert [(row["step"], row["episodes_failed"]) for row in metrics(run)] == [(step, 0) for step in range(1, 5)]
    assert (len(episodes), max(counts), again > 10, orphans > 64) == (512, 128, True, True)
