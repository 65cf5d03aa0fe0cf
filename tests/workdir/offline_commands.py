"""The commands, each in a process of its own and so with an empty mirror, against the stand-in for GCS."""

import json
import os
import signal
import subprocess
import urllib.request

import numpy as np
import pytest

import hs_jax
from hs_jax.workdir.lease import EXPIRY_SECONDS
from hs_jax.workdir.writer import Workdir
from tests.support.endpoint import completion, serving
from tests.support.processes import wait_until
from tests.support.runs import HS_JAX, flags, short_run, weights_in
from tests.support.tasks import write_task

RUN = "gs://bucket/run"


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A killed run leaves its mirror behind.
    for number in range(4):
        write_task(tmp_path / "suite" / f"task{number}", f"Write {number}.")
    return tmp_path / "suite"


def run(*words, environment=None):
    subprocess.run([*HS_JAX, *words], check=True, env=environment)


def rows(data):
    return [json.loads(line) for line in data.splitlines()]


def history(workdir):
    return [(e.step, e.task, e.harness, e.rollout, e.calls) for e in hs_jax.read_episodes(workdir)]


def test_a_run_killed_inside_a_checkpoint_ends_as_an_unbroken_local_one(gcs, tiny_model, suite, tmp_path):
    changes = {"train.steps": 4, "engine.deterministic": True, "checkpoint.keep": 2, "harnesses.wording": "terse"}
    config = flags(short_run(tiny_model, suite, changes))
    cached = os.environ | {"JAX_COMPILATION_CACHE_DIR": Workdir(RUN).compiled}

    def kill_before_the_commit_of(step):
        marker = ("POST", f"run/checkpoints/{step}/commit_success.txt")
        gcs.fault = lambda *request: 503 if request == marker else None
        with subprocess.Popen([*HS_JAX, "train", f"--workdir={RUN}", *config], env=cached) as process:
            try:
                wait_until(lambda: marker in gcs.requests or process.poll() is not None, seconds=600)
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        assert gcs.files(f"run/checkpoints/{step}/params")
        assert Workdir(RUN).kept_steps() == list(range(1, step))
        assert len(rows(gcs.files("run")["metrics.jsonl"])) >= step
        gcs.clock_offset += EXPIRY_SECONDS

    kill_before_the_commit_of(1)
    kill_before_the_commit_of(2)
    gcs.fault, gcs.requests = lambda *request: None, []
    run("train", f"--workdir={RUN}", *config, environment=cached)
    trained = gcs.requests.index(("POST", "run/checkpoints/4/commit_success.txt"))  # The report then reads episodes.
    downloads = [name for method, name in gcs.requests[:trained] if method == "READ"]
    assert any(name.startswith("run/compiled/") for name in downloads)
    assert not any(name.startswith("run/episodes/") for name in downloads)
    files = gcs.files("run")
    assert [(row["step"], row["gradient_norm"] > 0) for row in rows(files["metrics.jsonl"])] == [
        (step, True) for step in (1, 2, 3, 4)
    ]
    assert {name.split("/")[0] for name in gcs.files("run/checkpoints")} == {"3", "4"}
    assert ".lock" not in files

    run("train", f"--workdir={tmp_path}/whole", *config, environment=cached)
    run("export", RUN, f"{tmp_path}/from-bucket")
    hs_jax.export(tmp_path / "whole", tmp_path / "from-disk")
    weights = weights_in(tmp_path / "from-bucket")
    assert weights.tobytes() == weights_in(tmp_path / "from-disk").tobytes()
    assert np.abs(weights - weights_in(tiny_model)).max() > 1e-3
    assert history(RUN) == history(tmp_path / "whole")

    # The run as a model and as data, with an evaluation before and after.
    more = {"sft.data": RUN, "sft.min_reward": 0, "sft.batch_size": 2, "sft.epochs": 0, "train.steps": 1}
    more |= {"eval.tasks": suite, "eval.limit": 1, "harnesses.heldout": "base"}
    run("sft", "--workdir=gs://bucket/sft", *flags(short_run(RUN, suite, more)), environment=cached)
    assert Workdir("gs://bucket/sft").kept_steps() == [1]
    assert "eval" in rows(gcs.files("sft")["metrics.jsonl"])[0]
    assert {"step_000000/summary.json", "step_000001/summary.json"} < gcs.files("sft/eval").keys()
    protocol = [f"--tasks={suite}", "--limit=1", "--harnesses=base"]
    run("eval", f"--model={RUN}", "--workdir=gs://bucket/eval", *protocol, environment=cached)
    assert [(episode.step, episode.reward is None) for episode in hs_jax.read_episodes("gs://bucket/eval")] == [
        (4, False)
    ]


def test_an_evaluation_resumes_from_the_bucket(gcs, suite):
    with serving(lambda body: completion("Done.")) as (url, _):
        words = ["eval", f"--endpoint={url}", "--endpoint-model=m", f"--tasks={suite}", "--harnesses=base"]
        run(*words, f"--workdir={RUN}", "--limit=2")
        before = gcs.files("run")["episodes/episodes.jsonl"]
        run(*words, f"--workdir={RUN}")
    files = gcs.files("run")
    assert files["episodes/episodes.jsonl"].startswith(before)
    assert (len(rows(before)), len(rows(files["results.jsonl"])), len(history(RUN))) == (2, 4, 4)
    assert "summary.json" in files


def test_a_server_adds_to_the_episodes_in_the_bucket(gcs, suite):
    with serving(lambda body: completion("Done.")) as (url, _):
        words = [*HS_JAX, "serve", f"--endpoint={url}", "--endpoint-model=m", "--port=0", f"--workdir={RUN}"]
        for reward in (0, 1):
            with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
                try:
                    address = server.stdout.readline().split()[-1]
                    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}
                    for path, body in (("chat/completions", chat), ("reward", {"reward": reward})):
                        headers = {"Authorization": "Bearer a", "Content-Type": "application/json"}
                        request = urllib.request.Request(f"{address}/v1/{path}", json.dumps(body).encode(), headers)
                        urllib.request.urlopen(request).close()
                finally:
                    server.terminate()
            assert server.returncode == 0
    assert [episode.reward for episode in hs_jax.read_episodes(RUN)] == [0, 1]
