"""tpu.sh with servers and episode workers beside the trainer."""

import os
import shlex
import signal

import pytest

from tests.support import gcloud, programs
from tests.support.pod import Pod, write_script
from tests.support.programs import command_lines, starts_of

TRAIN = ["train", "--workdir=gs://bucket/run"]
PYTHON = "--sglang-python=sglang-python"
SHARE = {"chips": 4, "tensor": 1, "model": "a/b", "dtype": "bfloat16", "context": 108, "exports": "", "wants_ray": 1}


@pytest.fixture
def pod(tmp_path):
    with Pod(tmp_path, variables={"SHARED": str(tmp_path)}, hs_jax=programs.TRAINER, poll=0.05, grace=20) as pod:
        tools = {"sglang-python": programs.SERVER, "ray": programs.RAY, "docker": programs.DOCKER, "sudo": '"$@"'}
        for name, text in (tools | {"gcsfuse": programs.GCSFUSE, "mountpoint": "test -f ~/mounted"}).items():
            write_script(pod.cloud / "bin" / name, text)
        pod.environment["_HS_JAX_MOUNTS"] = str(tmp_path)
        pod.play(addresses=["127.0.0.1", "127.0.0.2"], variables={"SHARED": str(tmp_path), "_HS_JAX_POLL": "0.05"})
        pod.share(**SHARE)
        yield pod


def finish(launch, folder):
    (folder / "finish").write_text("0")
    assert launch.wait() == 0, launch.output


def url_of(server):
    return f"http://{server.flag('host')}:{server.flag('port')}"


@pytest.mark.ci
def test_all_parts_start_on_their_shares_and_end_together(pod, tmp_path):
    pod.share(**SHARE | {"chips": 8, "tensor": 2})
    setup = '--sglang-setup=cp "$(command -v sglang-python)" ~/python; echo made >>"$SHARED/made"'
    flags = ["--spot", "--sglang-python=~/python", setup, "--sglang-flag=--page-size=64", "--config.a=it's $a *"]
    launch = pod.start(*TRAIN, *flags)
    launch.wait_for("] serving", count=2)
    servers, [leader], [follower] = (starts_of(tmp_path, *a) for a in [("server", 2), ("trainer0", 1), ("trainer1", 1)])
    [head], [node] = starts_of(tmp_path, "ray0"), starts_of(tmp_path, "ray1")

    assert [(call[4], call[6], "--spot" in call) for call in pod.calls("create")] == [
        ("pod", "--accelerator-type=v5p-16", True),
        *((f"pod-sglang-{n}", "--accelerator-type=v5p-8", True) for n in range(2)),
    ]
    assert leader.arguments == follower.arguments and leader.arguments[:3] == [*TRAIN, flags[-1]]
    assert leader.flag("config.sglang.servers") == ",".join(sorted(map(url_of, servers)))
    wanted = {"tp-size": "4", "dp-size": "2", "model-path": "a/b", "context-length": "108", "page-size": "64"}
    assert all({name: server.flag(name) for name in wanted} == wanted for server in servers)
    mounts = starts_of(tmp_path, "gcsfuse")
    assert {mount.variables["HOME"] for mount in mounts} == {part.variables["HOME"] for part in [leader, *servers]}
    exports = leader.flag("config.sglang.exports")
    assert all(mount.arguments[-3:] == ["--only-dir=run/exports", "bucket", exports] for mount in mounts)

    assert leader.flag("config.rollout.ray") == node.flag("address") == f"127.0.0.1:{head.flag('port')}"
    assert "--head" in head.arguments and node.flag("node-ip-address") == "127.0.0.2"
    quiet = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
    for worker, ray in enumerate([head, node]):
        assert quiet.items() <= ray.variables.items() and ray.flag("resources") == '{"TPU": 0}'
        assert (pod.home(worker) / "ray_bootstrap_config.yaml").is_file()

    [token] = {part.variables["HS_JAX_TOKEN"] for part in [leader, *servers]}
    [ray_token] = {part.variables["RAY_AUTH_TOKEN"] for part in [leader, head, node]}
    assert token != ray_token and not {"RAY_AUTH_TOKEN", "HS_JAX_PROCESSES"} & set(servers[0].variables)
    files = [path.read_bytes() for path in pod.cloud.rglob("*") if path.is_file() and not path.is_symlink()]
    for secret in (token, ray_token):
        assert len(secret) == 64 and not any(secret.encode() in text for text in [*files, *command_lines()])
    assert "[sglang-1] serving" in pod.run("logs")[1]
    finish(launch, tmp_path)
    assert pod.processes() == []

    pod.share(**SHARE)
    finish(pod.start(*TRAIN, *flags), tmp_path)
    assert starts_of(tmp_path, "trainer0")[1].variables["HS_JAX_TOKEN"] != token
    assert (list(pod.state["resources"]), (tmp_path / "made").read_text().count("made")) == (["pod", "pod-sglang-0"], 2)
    assert pod.run("down")[0] == 0 and pod.state["resources"] == {}


@pytest.mark.ci
def test_a_dead_server_restarts_alone_and_a_preempted_one_moves(pod, tmp_path):
    launch = pod.start(*TRAIN, PYTHON, "--restarts=0")
    [first], _, _ = (starts_of(tmp_path, name, 1) for name in ["server", "trainer0", "trainer1"])
    assert pod.interrupt(launch) == 130, launch.output
    os.kill(first.pid, signal.SIGKILL)
    second = starts_of(tmp_path, "server", 2)[1]
    assert (second.arguments, second.variables["HS_JAX_TOKEN"]) == (first.arguments, first.variables["HS_JAX_TOKEN"])

    launch = pod.start(*TRAIN, PYTHON, "--restarts=0")
    launch.wait_for("The server ended with status 137")
    assert "Attaching" in launch.output and len(starts_of(tmp_path, "trainer0")) == 1
    for count, name in enumerate(["pod-sglang-0", "pod"], start=2):
        pod.preempt(name)
        trainer, server = starts_of(tmp_path, "trainer0", count)[-1], starts_of(tmp_path, "server", count + 1)[-1]
        starts_of(tmp_path, "trainer1", count)
        assert trainer.flag("config.sglang.servers") == url_of(server) != url_of(first)
        assert trainer.variables["HS_JAX_TOKEN"] == server.variables["HS_JAX_TOKEN"]
        assert (tmp_path / "saved").exists()
    finish(launch, tmp_path)
    assert [call[4] for call in pod.calls("create")] == ["pod", "pod-sglang-0", "pod-sglang-0", "pod"]
    assert pod.processes() == []


@pytest.mark.ci
def test_stop_ends_the_trainer_before_a_server_in_an_image_and_down_finds_a_lone_server(pod, tmp_path):
    launch = pod.start(*TRAIN, "--sglang-image=my/image:1", "--type=v6e-8")
    [server], [trainer], _ = (starts_of(tmp_path, name, 1) for name in ["server", "trainer0", "trainer1"])
    assert "my/image:1" in server.arguments and pod.state["resources"]["pod-sglang-0"]["type"] == "v6e-4"
    assert server.variables["HS_JAX_TOKEN"] == trainer.variables["HS_JAX_TOKEN"]
    assert "--volume={0}:{0}:ro".format(trainer.flag("config.sglang.exports")) in server.arguments
    assert (pod.run("stop")[0], launch.wait(), pod.processes()) == (0, 1, []), launch.output
    assert (tmp_path / "saved").read_text().count("beside a server") == 2

    pod.play(resources={"pod-sglang-0": pod.state["resources"]["pod-sglang-0"]})
    assert "[sglang-0] serving" in pod.run("logs")[1]
    assert pod.run("down")[0] == 0 and pod.state["resources"] == {}


@pytest.mark.ci
def test_a_server_that_never_stays_up_is_a_crash(pod, tmp_path):
    (tmp_path / "broken").touch()
    status, output = pod.run(*TRAIN, PYTHON, "--restarts=0")
    assert (status, len(starts_of(tmp_path, "server")), pod.processes()) == (1, 4, []), output
    assert "Worker sglang-0: main ended (1)" in output


@pytest.mark.ci
@pytest.mark.parametrize(
    ("flags", "status", "message", "tpus"),
    [([], 2, "--sglang-python=PATH", 1), (["--sglang-python=/absent"], 1, "has no package sgl_jax", 2)],
)
def test_a_missing_sglang_that_shows_only_on_the_vms_starts_nothing(pod, tmp_path, flags, status, message, tpus):
    ended, output = pod.run(*TRAIN, *flags)
    assert (ended, len(pod.calls("create")), starts_of(tmp_path, "trainer0")) == (status, tpus, []), output
    assert message in output and "billed until" in output


@pytest.fixture
def configs(pod):
    write_script(pod.checkout / "configs/small.py", "    config.sglang.chips = 8  # Two hosts.")
    write_script(pod.checkout / "mine.py", '    config = hs_jax.load_config("small")\n    config.sglang.tensor = 4')
    write_script(pod.checkout / "own.py", '    config = load_config("small")\n    config.sglang.servers = urls()')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=mine.py"], "gives 8 chips"),
        (["--config.sglang.chips=4"], "--config.sglang.chips=0"),
        (["--config=small", PYTHON, "--sglang-image=a"], "only one"),
        (["--config=small", PYTHON, "--config.sglang.chips=6"], "multiple of 4"),
        (["--config=small", PYTHON, "--config.sglang.tensor=8"], "1, 2 or 4"),
        (["--config=small", PYTHON, "--config.sglang.exports=here"], "absolute path"),
        (["--config=small", PYTHON, "--type=v3-32"], "No TPU for servers"),
        (["--name=pod-sglang-0"], "those of servers"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_billed(pod, configs, flags, message):
    status, output = pod.run(*TRAIN, *flags)
    assert (status, pod.state["calls"]) == (2, []) and message in output, output


@pytest.mark.parametrize(
    ("flags", "servers"),
    [
        (["--config=mine.py", PYTHON], 2),
        (["--config=mine.py", "--config.sglang.chips=0"], 0),
        (["--config=mine.py", "--config.sglang.servers=http://127.0.0.1:1"], 0),
        (["--config=own.py"], 0),
    ],
)
def test_a_dry_run_shows_the_servers(pod, configs, flags, servers):
    status, output = pod.run(*TRAIN, "--dry-run", *flags)
    calls = [gcloud.parse(shlex.split(line)[1:]) for line in output.splitlines() if line.startswith("gcloud")]
    created = [name for command, name, _ in calls if command.endswith("create")]
    assert (status, created) == (0, ["pod", "pod-sglang-0", "pod-sglang-1"][: 1 + servers]), output
    assert ("--dp-size=1" in output) == bool(servers) and pod.state["calls"] == []
