import ast
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import gcloud
from tests.support.pod import ROOT, Pod, write_script
from tests.support.processes import wait_until
from tests.support.programs import command_lines

OFFLINE = ["JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID", "TPU_ACCELERATOR_TYPE"]
OFFLINE += ["TPU_LIBRARY_PATH", "ALLOW_MULTIPLE_LIBTPU_LOAD"]
AWKWARD = ["a b  c", 'it\'s "so"', "$HOME $(id) `id` \\n \\", "a,b;c", "one\ntwo\n", "*", "", "é 中", "%s & --", "end"]
WORKDIR = "--workdir=gs://bucket/run"
SECRET = "hf_not-to-be-seen"

# On its nth start, a worker does what the nth word of $SHARED/plan-WORKER says.
HS_JAX = r"""
me=$SHARED/worker-$HS_JAX_PROCESS_ID
printf '%s\0' "$@" >"$me.arguments"
env -0 >"$me.environment"
echo $$ >>"$me.starts"
count=$(wc -l <"$me.starts")
read -ra plan <"$SHARED/plan-$HS_JAX_PROCESS_ID"
step=${plan[count - 1]}
if [[ $step == hang ]]; then trap '' TERM; else trap 'echo checkpoint >>"$me.saved"; exit 143' TERM; fi
sleep 600 &
echo "start $count of worker $HS_JAX_PROCESS_ID"
touch "$me.ready-$count"
until [[ -f $SHARED/worker-0.ready-$count && -f $SHARED/worker-1.ready-$count ]]; do sleep 0.02; done
[[ $step == hang || $step == wait ]] || exit "$step"
until [[ -f $SHARED/finish ]]; do sleep 0.05; done
echo finished
"""


@pytest.fixture
def pod(tmp_path):
    with Pod(tmp_path, variables={"SHARED": str(tmp_path)}, hs_jax=HS_JAX, poll=0.02, grace=1) as pod:
        yield pod
    assert pod.processes() == []


@pytest.fixture
def plan(tmp_path):
    def write(*plans):
        for worker, steps in enumerate(plans):
            (tmp_path / f"plan-{worker}").write_text(steps + "\n")

    return write


def starts(folder):
    return [len((folder / f"worker-{worker}.starts").read_text().split()) for worker in range(2)]


def words(path):
    return path.read_text().split("\0")[:-1]


def test_a_launch_delivers_arguments_files_and_secrets_and_nothing_else(pod, plan, tmp_path):
    plan("wait", "wait")
    pod.play(queue=["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"], addresses=["127.0.0.1", "127.0.0.2"])
    for name in ["my checkout/.env", "my checkout/runs/old", "elsewhere/task.json"]:
        write_script(tmp_path / name, "")
    (pod.checkout / "my tasks").symlink_to(tmp_path / "elsewhere")
    overrides = [f"--config.a.b{index}={value}" for index, value in enumerate(AWKWARD)]
    environment = dict.fromkeys(OFFLINE, "1") | {"HF_TOKEN": SECRET, "WANTED": "a 'b'\n", "UNWANTED": "1"}
    launch = pod.start("sft", "--spot", "--env=WANTED", WORKDIR, *overrides, "--config.c", "-1", **environment)
    launch.wait_for("[1] start 1 of worker 1")

    assert not any(SECRET.encode() in line for line in command_lines())
    (tmp_path / "finish").touch()
    assert launch.wait() == 0, launch.output
    for worker in range(2):
        assert words(tmp_path / f"worker-{worker}.arguments") == ["sft", WORKDIR, *overrides, "--config.c=-1"]
        seen = dict(word.split("=", 1) for word in words(tmp_path / f"worker-{worker}.environment"))
        wanted = {"HS_JAX_COORDINATOR": f"127.0.0.1:{pod.port}", "HS_JAX_PROCESSES": "2", "HF_TOKEN": SECRET}
        assert (wanted | {"HS_JAX_PROCESS_ID": str(worker), "WANTED": "a 'b'\n"}).items() <= seen.items()
        assert seen.pop("JAX_PLATFORMS") == "tpu,cpu" and not {*OFFLINE, "UNWANTED"} & set(seen)
        code = pod.home(worker) / "hs-jax/code"
        assert {path.name for path in code.iterdir()} == {"launch", "fake-bin", "my tasks"}
        assert (code / "my tasks/task.json").resolve().is_relative_to(code.resolve())
    assert not set(OFFLINE) & set(pod.state["seen_variables"])
    assert not any(SECRET.encode() in path.read_bytes() for path in (pod.cloud / "vms").rglob("*") if path.is_file())
    assert SECRET not in launch.output + str(pod.state["calls"])
    assert [launch.output.count(text) for text in ["setup tpu", "finished", "greeting"]] == [2, 2, 0]
    [create] = pod.calls("create")
    assert {"--spot", "--accelerator-type=v5p-16", "--runtime-version=v2-alpha-tpuv5"} <= set(create)
    assert pod.processes() == []


def test_run_passes_any_command_and_returns_its_failure_without_a_restart(pod, tmp_path):
    script = 'printf "%s\\0" "$@" >>"$SHARED/$HS_JAX_PROCESS_ID"; exit $((HS_JAX_PROCESS_ID * 7))'
    status, output = pod.run("run", "--", "bash", "-c", script, "-", *AWKWARD, "--", "--dry-run")
    assert status == 7, output
    assert words(tmp_path / "1") == [*AWKWARD, "--", "--dry-run"]


@pytest.mark.ci
def test_a_crash_ends_hung_workers_before_the_restart_and_a_mistake_is_not_restarted(pod, plan, tmp_path):
    plan("hang 2", "1 wait")
    status, output = pod.run("train", WORKDIR)
    assert (status, starts(tmp_path)) == (2, [2, 2]), output
    assert pod.processes() == []


@pytest.mark.ci
def test_only_crashes_in_a_row_count(pod, plan, tmp_path):
    plan("wait wait wait wait 0", "1 143 1 9 0")  # Worker 0 exits with 143 whenever the launcher ends it.
    status, output = pod.run("train", WORKDIR, "--restarts=1")
    assert (status, starts(tmp_path)) == (9, [4, 4]), output


@pytest.mark.ci
def test_a_preempted_tpu_is_requested_again(pod, plan, tmp_path):
    plan("wait 0", "wait 0")
    launch = pod.start("train", WORKDIR, "--spot", "--restarts=0")
    launch.wait_for("start 1 of", count=2)
    pod.preempt()
    assert (launch.wait(), starts(tmp_path)) == (0, [2, 2]), launch.output
    first, second = pod.calls("create")
    assert first == second


@pytest.mark.ci
def test_the_job_outlives_connections_and_the_launcher(pod, plan, tmp_path):
    plan("wait", "wait")
    pod.play(drops=["tar -x", "start main", "start main", "status main 0"])
    first = pod.start("train", WORKDIR)
    first.wait_for("start 1 of", count=2)
    pids = [pod.pid(0), pod.pid(1)]
    pod.play(offline=4)
    first.wait_for("gcloud failed; trying again")
    wait_until(lambda: not pod.state["offline"])
    assert (pod.interrupt(first), pod.state["drops"]) == (130, [])

    status, output = pod.run("train", WORKDIR, "--config.seed=1")
    assert status == 2 and "is running another command" in output
    second = pod.start("train", WORKDIR)
    second.wait_for("Attaching")
    assert [pod.pid(0), pod.pid(1)] == pids
    (tmp_path / "finish").touch()
    assert (second.wait(), starts(tmp_path), len(pod.calls("create"))) == (0, [1, 1], 1), second.output


@pytest.mark.ci
def test_stop_and_down_let_the_job_save_and_are_not_undone_by_an_attached_launcher(pod, plan, tmp_path):
    plan("wait wait", "wait wait")
    pod.environment["_HS_JAX_GRACE"] = "30"  # On a busy machine, a job may need more than a second to save.
    for count, command in enumerate(["stop", "down"], start=1):
        launch = pod.start("train", WORKDIR)
        launch.wait_for(f"start {count} of", count=2)
        status, output = pod.run("logs")
        assert status == 0 and "start 1 of worker 0" in output and f"[1] start {count} of worker 1" in output
        assert pod.run(command)[0] == 0
        assert launch.wait() == 1, launch.output
        assert (tmp_path / "worker-0.saved").read_text().split() == ["checkpoint"] * count
    assert (starts(tmp_path), len(pod.calls("create")), pod.state["resources"]) == ([2, 2], 1, {})
    assert pod.run("down")[0] == 0


@pytest.mark.ci
def test_a_worker_that_lost_its_job_is_a_crash(pod, plan, tmp_path):
    plan("wait 0", "wait 0")
    launch = pod.start("train", WORKDIR)
    launch.wait_for("start 1 of", count=2)
    pids = gcloud.processes_in(pod.home(1))
    subprocess.run(["bash", "-c", 'kill -STOP "$@"; kill -KILL "$@"', "-", *map(str, pids)], capture_output=True)
    assert (launch.wait(), starts(tmp_path)) == (0, [2, 2]), launch.output
    assert "(lost)" in launch.output


def test_a_failed_setup_starts_nothing(pod, tmp_path):
    write_script(pod.checkout / "launch/setup.sh", '((HS_JAX_PROCESS_ID == 0)) || { echo "no disk" >&2; exit 2; }')
    status, output = pod.run("train", WORKDIR)
    assert status == 1 and "[1] no disk" in output and "Set-up failed" in output
    assert not list(tmp_path.glob("*.starts"))


def test_a_failed_request_gives_its_reason(pod):
    pod.play(queue=["FAILED"])
    status, output = pod.run("train", WORKDIR)
    assert status == 1 and "no more capacity" in output


def test_a_tpu_of_another_type_is_left_alone(pod):
    pod.play(resources={"pod": {"type": "v4-8", "states": ["ACTIVE"], "addresses": ["127.0.0.1"]}})
    status, output = pod.run("train", WORKDIR)
    assert status == 2 and "is a v4-8" in output
    assert pod.calls("ssh") == pod.calls("delete") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "Give --workdir"),
        (["train", "--workdir=runs/a"], "Give --workdir"),
        (["train", WORKDIR, "--sopt"], "Unknown argument --sopt"),
        (["train", WORKDIR, "--config.seed"], "needs a value"),
        (["train", WORKDIR, "--type=v5e-8"], "v5litepod"),
        (["train", WORKDIR, "--name=a;b"], "Give --name"),
        (["train", WORKDIR, "--restarts=x"], "whole number"),
        (["train", WORKDIR, "--env=JAX_PLATFORMS"], "never passed on"),
        (["train", WORKDIR, "--env=ABSENT"], "not exported"),
        (["train", WORKDIR, f"--env=KEY={SECRET}"], "only a name"),
        (["train", WORKDIR, "--config.tasks.train=../cloud"], "not copied"),
        (["run"], "Give a command"),
    ],
)
def test_a_mistake_is_refused_before_any_call(pod, arguments, message):
    status, output = pod.run(*arguments)
    assert (status, pod.state["calls"]) == (2, [])
    assert message in output and SECRET not in output


def test_a_dry_run_prints_valid_commands_and_runs_none(pod):
    overrides = [f"--config.a={value}" for value in AWKWARD]
    flags = ["--dry-run", "--project=p", "--internal-ip", "--create-flag=--reserved", "--type=v6e-16"]
    status, output = pod.run("train", *flags, WORKDIR, *overrides, HF_TOKEN=SECRET)
    assert status == 0 and "HF_TOKEN" in output and SECRET not in output
    assert shlex.split(output[output.index("hs-jax train") :].replace("\n#   ", "\n"))[3:] == overrides
    output += "".join(pod.run(command, *flags)[1] for command in ["logs", "stop", "down"])
    calls = [gcloud.parse(shlex.split(line)[1:]) for line in output.splitlines() if line.startswith("gcloud")]
    assert [command.split()[1] for command, _, _ in calls] == ["create", *["ssh"] * 5, "delete"]
    assert calls[0][2].items() >= {"--runtime-version": "v2-alpha-tpuv6e", "--reserved": "", "--project": "p"}.items()
    assert pod.state["calls"] == []


@pytest.mark.full
def test_the_stand_in_accepts_only_what_gcloud_has():
    """Reads the SDK's table for shell completion. gcloud itself is not run."""
    table = Path(shutil.which("gcloud") or "/none/none").resolve().parents[1] / "data/cli/gcloud_completions.py"
    if not table.is_file():
        pytest.skip("the Google Cloud CLI is not installed")
    tree = ast.literal_eval("{" + table.read_text().partition("{")[2])
    for command, flags in gcloud.FLAGS.items():
        node = tree
        for word in ["compute", "tpus", *command.split()]:
            node = node["commands"][word]
        real = {flag: kind != "bool" for flag, kind in (tree["flags"] | node["flags"]).items()}
        assert (gcloud.GLOBAL_FLAGS | flags).items() <= real.items()


def test_the_manual_names_every_option(pod):
    options = set(re.findall(r"--[a-z-]+", " ".join(re.findall(r"^  (--.*?)  ", pod.run("--help")[1], re.MULTILINE))))
    cells = re.findall(r"^\| (`--.*?) \|", (ROOT / "docs/launching.md").read_text(), re.MULTILINE)
    assert options == set(re.findall(r"--[a-z-]+", " ".join(cells)))
