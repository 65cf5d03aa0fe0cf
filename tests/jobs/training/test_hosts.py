"""Two processes with two devices each, started by launch/tpu.sh through the stand-in for gcloud."""

import json
import os
import signal
import statistics
import subprocess

import numpy as np
import pytest

import hs_jax
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.workdir.writer import Workdir
from tests.support.compiler import quick_compiler
from tests.support.episodes import token_call, token_episode
from tests.support.models import VALID_IDS, assert_gradients_match, write_model, write_moe
from tests.support.pod import Pod
from tests.support.processes import wait_until
from tests.support.recorded_step import gradient_in, train_once
from tests.support.runs import HS_JAX, flags, metrics, short_run, using_devices


@pytest.fixture
def pod(tmp_path, request):
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": os.environ["JAX_COMPILATION_CACHE_DIR"]}
    variables |= {} if request.node.get_closest_marker("full") else quick_compiler()
    with Pod(tmp_path, variables=variables, poll=2) as running:
        yield running


def logged_steps(workdir):
    return (workdir / "metrics.jsonl").read_text().count("\n") if (workdir / "metrics.jsonl").exists() else 0


@pytest.mark.ci
@pytest.mark.parametrize(
    ("write", "changes", "mesh"),
    [
        (write_model, {}, {}),
        pytest.param(write_moe, {"loss.algorithm": "ppo"}, {"mesh.expert": 4}, marks=pytest.mark.full),
    ],
)
def test_two_processes_give_one_processes_gradient(pod, tmp_path, write, changes, mesh):
    random = np.random.default_rng(0)

    def episode(number):
        own, sampled = (random.integers(VALID_IDS, size=random.integers(20, 90)) for _ in range(2))
        call = token_call(None, [*range(50), *own], sampled, logprobs=random.normal(-7, 0.5, len(sampled)))
        return token_episode([call], random.random(), task=str(number // 4))

    write_episodes(recorded := tmp_path / "episodes.jsonl", map(episode, range(12)))
    overrides = {"model.path": str(write(tmp_path / "model")), "optimizer.clip_norm": 1e9}
    overrides |= {"rollout.max_prompt_tokens": 128, "rollout.max_response_tokens": 128}
    with using_devices(1):
        train_once(recorded, tmp_path / "one", overrides | changes)
    arguments = [str(recorded), str(tmp_path / "two"), json.dumps(overrides | changes | mesh)]
    status, output = pod.run("run", "--", "python", "-m", "tests.support.recorded_step", *arguments)
    assert status == 0, output
    assert_gradients_match(gradient_in(tmp_path / "two"), gradient_in(tmp_path / "one"))
    if changes:  # Only the value head has a gradient while it is 0.
        assert_gradients_match(
            *({"head": gradient_in(tmp_path / run, "critic_adam")["value_head"]} for run in ("two", "one"))
        )


SHORT = {"eval.tasks": "", "train.tasks_per_step": 2, "rollout.group_size": 4, "tasks.grader": "reply_hash"}
SHORT |= {"schedule.kind": "bandit", "bandit.warmup_steps": 3, "harnesses.train": "cover3"}


@pytest.mark.full
@pytest.mark.parametrize(("steps", "changes"), [(7, SHORT | {"checkpoint.every": 2}), (30, {"checkpoint.every": 4})])
def test_the_quickstart_survives_a_kill_and_resumes_on_another_mesh(pod, tmp_path, bubblewrap, steps, changes):
    workdir = tmp_path / "run"
    command = ["train", "--config=quickstart", f"--workdir={workdir}", *flags(changes)]
    launch = pod.start(*command, f"--config.train.steps={steps - 1}")
    wait_until(lambda: Workdir(workdir).kept_steps() or launch.process.poll() is not None, seconds=900)
    pod.kill(worker=1)
    assert launch.wait(1800) == 0, launch.output
    assert "Resuming after step" in launch.output
    status, output = pod.run(
        *command, f"--config.train.steps={steps}", "--config.mesh.data=2", "--config.mesh.sequence=2"
    )
    assert status == 0, output

    rows = metrics(workdir)
    assert [row["step"] for row in rows] == list(range(1, steps + 1))
    assert all(row["gradient_norm"] > 0 and row["logprob_gap_max"] < 1e-3 for row in rows)
    assert {(e.step, c.tokens.weight_version) for e in hs_jax.read_episodes(workdir) for c in e.calls} == {
        (step + 1, step) for step in range(steps)
    }
    if "schedule.kind" in changes:
        assert all(0 < abs(row["transferability"]) < 1 for row in rows[1:])
    if evaluations := sorted(workdir.glob("eval/*")):
        before, *_, after = (statistics.fmean(e.reward for e in hs_jax.read_episodes(f)) for f in evaluations)
        print(f"before {before:.3f}, after {after:.3f}")
        assert after - before > 0.1


@pytest.mark.full
def test_sigterm_to_a_follower_keeps_the_last_step_and_a_mistake_ends_all_hosts(pod, tiny_model, suite, tmp_path):
    workdir = tmp_path / "run"
    command = ["train", f"--workdir={workdir}", *flags(short_run(tiny_model, suite, {"checkpoint.every": 999}))]
    launch = pod.start(*command, "--config.train.steps=19")  # A longer run would first compile every shape.
    wait_until(lambda: logged_steps(workdir) or launch.process.poll() is not None, seconds=600)
    pod.kill(1, signal.SIGTERM)
    launch.wait_for("The job got SIGTERM")
    launch.close()
    pod.preempt()
    assert Workdir(workdir).kept_steps() == [logged_steps(workdir)]

    status, output = pod.run(*command, "--config.seed=1")
    assert (status, output.count("seed was 0"), "Traceback" in output) == (2, 2, False), output


@pytest.mark.ci
def test_sigterm_stops_a_rollout_and_keeps_the_step_before(tiny_model, suite, tmp_path):
    config = flags(short_run(tiny_model, suite, {"train.steps": 19, "checkpoint.every": 999}))
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "HS_JAX_CACHE": str(tmp_path / "cache")}
    with subprocess.Popen([*HS_JAX, "train", f"--workdir={tmp_path}", *config], env=environment) as run:
        try:
            wait_until(lambda: logged_steps(tmp_path) or run.poll() is not None, seconds=600)
        finally:
            run.terminate()
    assert run.returncode == 143
    assert Workdir(tmp_path).kept_steps() == [logged_steps(tmp_path)]
    assert list(tmp_path.glob("cache/compiled/*/*")), "compiled programs are kept for the resume"


@pytest.mark.parametrize(
    "values", [("a:1", "2", ""), ("a", "2", "0"), ("a:1", "2", "2"), ("127.0.0.1:70000", "2", "0")]
)
def test_half_a_cluster_is_refused(train, tmp_path, monkeypatch, values):
    for name, value in zip(("COORDINATOR", "PROCESSES", "PROCESS_ID"), values, strict=True):
        monkeypatch.setenv(f"HS_JAX_{name}", value)
    with pytest.raises(hs_jax.UserError, match="all or none"):
        train(tmp_path)


@pytest.mark.full
def test_divergence_ends_all_hosts_without_a_restart(pod, tiny_model, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    config = {"model.path": tiny_model, "sft.data": chats, "sft.batch_size": 1, "train.steps": 1, "lora.rank": 4}
    config |= {"optimizer.learning_rate": 1e3, "optimizer.offload": True}
    status, output = pod.run("sft", f"--workdir={tmp_path}/run", *flags(config))
    assert (status, output.count("has diverged"), "Traceback" in output) == (2, 2, False), output
    assert Workdir(tmp_path / "run").kept_steps() == []
