"""What the launchers find before they create, install or start anything."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hs_jax.cli import check, share
from hs_jax.core.config import load_config
from hs_jax.jobs.setup.inputs import forget_inputs
from tests.support.pod import ROOT, Pod, link_tools, write_script
from tests.support.runs import flags

BUCKET = "--workdir=gs://bucket/run"
FEW = "builtin:train:copy:size=2"
QUICK = {"tasks.train": FEW, "eval.tasks": "", "eval.every": 0, "harnesses.train": "base"}
PYTHON = f'PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.quote(sys.executable)} "$@"'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (checkout := tmp_path / "checkout").mkdir()
    monkeypatch.chdir(checkout)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path / "cache"))
    Path("broken.jsonl").write_text("{not JSON")
    Path("mine.py").write_text("def reward(*_): ...")
    Path("sums.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}')
    Path("sums.py").write_text("def reward(completion, solution): ...\ndef right(completion, answer): ...\n")
    Path("tool.py").write_text('def add(a: int) -> int:\n    "Adds."')
    Path("heavy.py").write_text("import only_on_the_hosts")
    for left_out in ("runs", ".hidden"):
        Path(left_out).mkdir()
        Path(left_out, "mine.py").write_text("def reward(*_): ...")

    def run(*words, command="train", **overrides):
        forget_inputs()
        status = check.main([command, *words, *flags(overrides)])
        return status, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.stpes": 3}, "Did you mean train.steps?"),
        ({"train.steps": "many"}, "train.steps='many'"),
        ({"tasks.train": ""}, "tasks.train is not set"),
        ({"tasks.train": "taks.jsonl"}, "taks.jsonl"),
        ({"tasks.train": "broken.jsonl"}, "line 1"),
        ({"tasks.train": "/only/there,broken.jsonl"}, "line 1"),
        ({"eval.tasks": "broken.jsonl"}, "line 1"),
        ({"harnesses.train": "S9T0O0C0W0"}, "S9"),
        ({"harnesses.heldout": "heldout81"}, "heldout81"),
        ({"tasks.grader": "mine.py:rewrad"}, "Did you mean reward?"),
        ({"tools.extra": "absent.py:tool"}, "absent.py does not exist"),
        ({"schedule.plugin": "mine.py:schedule"}, "does not define schedule"),
        ({"model.path": "./absent"}, "is not a folder"),
        ({"train.minibatches": 99}, "a group is never divided"),
        ({"eval.every": 5}, "eval.tasks is not"),
        ({"eval.tasks": FEW, "eval.behaviours": True}, "eval.behaviours needs a judge"),
        ({"sglang.chips": 4}, "no server is named"),
        ({"train.refill": 1}, "train.refill cannot be used"),
        ({"tasks.train": "sums.jsonl", "tasks.grader": "sums.py:reward"}, "solution"),
        ({"tasks.train": "sums.jsonl@weight=2@grader=runs/mine.py:reward"}, "runs/mine.py is not copied"),
        ({"train.row_tokens": 8}, "cannot hold a sequence"),
        ({"tasks.grader": "runs/mine.py:reward"}, "runs/mine.py is not copied"),
        ({"tasks.train": f"{FEW},.hidden/mine.py:Suite"}, ".hidden/mine.py is not copied"),
    ],
)
def test_a_mistake_is_found(run, overrides, message):
    status, said = run("--copied", "--config=quickstart", BUCKET, **QUICK | overrides)
    assert status == 2 and message in said, said


@pytest.mark.parametrize(
    ("overrides", "unchecked"),
    [
        ({"tasks.train": f"{FEW},/only/there"}, "tasks.train, since /only/there is not on this machine"),
        ({"eval.tasks": "~/only/there"}, "eval.tasks, since ~/only/there is not on this machine"),
        ({"model.path": "gs://bucket/parent"}, "the model's config, since gs://bucket/parent is not on this machine"),
        ({"model.path": "someone/model"}, "the model's config, since this machine has no connection"),
        ({"schedule.plugin": "heavy.py:make"}, "schedule.plugin, since this Python has no module only_on_the_hosts"),
    ],
)
def test_what_only_the_hosts_can_judge_is_named_and_the_rest_is_checked(run, overrides, unchecked):
    status, said = run("--copied", "--config=quickstart", BUCKET, **QUICK | overrides)
    assert status == 0 and f"NOT checked: {unchecked}" in said and "tasks.train (2 tasks)" in said, said


def test_on_the_machine_of_the_run_every_path_counts(run):
    local = ["--config=quickstart", "--workdir=run"]
    assert run(*local, **QUICK | {"tasks.train": "/only/there"})[0] == 2
    status, said = run(*local, **QUICK | {"schedule.plugin": "runs/mine.py:reward"})
    assert status == 0 and "NOT checked" not in said and "Left for the run to check: the sandbox" in said
    assert "the mesh" in said and not Path("run").exists()


def test_a_path_outside_the_checkout_is_checked_and_said_not_to_be_copied(run, tmp_path):
    (tmp_path / "far.py").write_text("def make(): ...")
    plugins = {"schedule.plugin": f"{tmp_path}/far.py:make", "rollout.chat": f"{Path.cwd()}/mine.py:reward"}
    status, said = run("--copied", "--config=quickstart", BUCKET, **QUICK | plugins)
    assert status == 0 and f"{tmp_path}/far.py is not copied" in said and "mine.py is not" not in said, said


@pytest.mark.parametrize(
    ("tasks", "grader", "name"),
    [("sums.jsonl", "{}/sums.py:right", "sums.py"), ("{}/sums.jsonl@grader=sums.py:right", "", "sums.jsonl")],
)
def test_a_typed_absolute_path_into_the_checkout_is_warned_of(run, tasks, grader, name):
    own = QUICK | {"tasks.train": tasks.format(Path.cwd()), "tasks.grader": grader.format(Path.cwd())}
    status, said = run("--copied", "--config=quickstart", BUCKET, **own)
    assert status == 0 and f"will not find {Path.cwd() / name}" in said and f"Write {name}." in said, said
    assert "will not find" not in run("--config=quickstart", "--workdir=run", **own)[1]


def test_a_path_that_a_config_builds_from_its_own_is_fine(run):
    Path("own.py").write_text(
        "from pathlib import Path\nfrom hs_jax.core.config import load_config\n"
        "def get_config():\n    config = load_config('quickstart')\n"
        "    config.schedule.plugin = f'{Path(__file__).resolve().parent}/mine.py:reward'\n    return config\n"
    )
    status, said = run("--copied", "--config=own.py", BUCKET, **QUICK)
    assert status == 0 and "schedule.plugin" in said and "mine.py" not in said, said


def test_a_table_with_plain_functions_passes_and_needs_no_config(run):
    own = {"tasks.train": "sums.jsonl", "tasks.grader": "sums.py:right", "tools.extra": "tool.py:add"}
    status, said = run("--copied", BUCKET, **own | {"model.path": "nano"})
    assert status == 0 and "tasks.train (1 tasks)" in said and "NOT checked" not in said, said


def test_sft_has_its_data_checked_and_needs_no_tasks(run):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}))
    given = ["--config=base", BUCKET, "--config.model.path=nano"]
    assert "sft.data (1 examples)" in run(*given, "--config.sft.data=chats.jsonl", command="sft")[1]
    assert run(*given, "--config.sft.data=broken.jsonl", command="sft")[0] == 2


@pytest.mark.parametrize("source", [[BUCKET], ["--workdir=/only/there"], [BUCKET, "--config=/only/there.py"]])
def test_with_a_config_out_of_reach_the_command_line_is_still_checked(run, source):
    status, said = run("--copied", *source, "--change", **{"train.steps": 9})
    assert status == 0 and "NOT checked: all but the command line" in said, said
    assert run("--copied", *source, **{"train.stpes": 9})[0] == 2
    assert run("--copied", *source, **{"tasks.train": "broken.jsonl"})[0] == 2


def test_a_workdir_alone_brings_its_config_and_gets_new_servers(run, capsys):
    launched = {"sglang.chips": 4, "sglang.servers": "http://127.0.0.1:1", "sglang.exports": "/old"}
    config = load_config("quickstart", QUICK | launched | {"rollout.ray": "127.0.0.1:1"}).to_dict()
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps({"format_version": 1, "command": "train", "config": config}))
    status, said = run("--with-servers", "--workdir=run")
    assert status == 0 and "tasks.train (2 tasks)" in said, said
    assert share.main(["--workdir=run", "--change"]) == 0
    assert {"share.chips=4", "share.exports=run/exports", "share.wants_ray=1"} <= set(capsys.readouterr().out.split())


@pytest.fixture
def pod(tmp_path):
    with Pod(tmp_path, hs_jax='echo "started $*"', poll=0.02) as pod:
        yield pod


@pytest.mark.parametrize("dry_run", [["--dry-run"], pytest.param([], marks=pytest.mark.ci)])
def test_tpu_sh_creates_nothing_after_a_misspelt_key(pod, dry_run):
    write_script(pod.checkout / ".venv/bin/python", PYTHON)
    status, output = pod.run("train", *dry_run, BUCKET, "--config=quickstart", "--config.train.stpes=3")
    assert (status, pod.state["calls"]) == (2, []), output
    assert "Did you mean train.steps?" in output and "--skip-check" in output and "gcloud" not in output


@pytest.mark.ci
def test_tpu_sh_checks_tasks_with_the_python_on_the_path_unless_told_not_to(pod):
    write_script(pod.cloud / "bin/python3", PYTHON)
    arguments = ["train", BUCKET, "--config=quickstart", "--config.tasks.train=taks"]
    status, output = pod.run(*arguments)
    assert (status, pod.state["calls"]) == (2, []) and "taks" in output, output
    assert pod.run(*arguments, "--skip-check", "--dry-run")[0] == 0


def test_without_the_package_tpu_sh_knows_the_keys_says_what_it_left_and_goes_on(pod):
    (pod.checkout / "docs").symlink_to(ROOT / "docs")
    write_script(pod.cloud / "bin/python3", "echo ModuleNotFoundError >&2; exit 1")
    status, output = pod.run("train", BUCKET, "--config.train.stpes=3")
    assert (status, pod.state["calls"]) == (2, []) and "Unknown config key train.stpes" in output
    status, output = pod.run("train", BUCKET, "--change", "--config.train.steps", "3", "--dry-run")
    assert status == 0 and "NOT checked: the config, its tasks" in output and "ModuleNotFound" not in output
    assert f"hs-jax train {BUCKET} --change --config.train.steps=3" in output


def test_tpu_sh_refuses_the_name_that_plan_gives_a_slice_with_its_servers(pod):
    status, output = pod.run("train", BUCKET, "--type=v5p-32+v5p-8")
    assert (status, pod.state["calls"]) == (2, []) and "--type=v5p-32." in output and "billed" not in output, output


@pytest.mark.ci
def test_worker_0_checks_before_servers_are_requested(pod):
    answer = "if [[ $2 == *check ]]; then echo No such tasks.; exit 2; fi; echo share.chips=4; echo share.tensor=4"
    write_script(pod.checkout / "fake-bin/python", answer)
    status, output = pod.run("train", BUCKET, "--sglang-python=python")
    assert (status, list(pod.state["resources"])) == (2, ["pod"]) and "No such tasks." in output, output


@pytest.fixture
def local(tmp_path, pod):
    """Runs another launcher of the pod's checkout. Its setup.sh leaves a mark, and a Python."""
    link_tools(tmp_path / "bin")
    write_script(pod.checkout / "later/python", PYTHON)
    setup = 'cd "$(dirname "$0")/.."; touch installed; mkdir -p .venv/bin; cp later/python .venv/bin'
    write_script(pod.checkout / "launch/setup.sh", setup)

    def run(script, *arguments, **variables):
        variables |= {"PATH": str(tmp_path / "bin"), "CUDA_VISIBLE_DEVICES": "0"}
        command = ["bash", f"launch/{script}", "train", "--config=quickstart", "--workdir=run", *arguments]
        done = subprocess.run(command, cwd=pod.checkout, env=variables, capture_output=True, text=True)
        return done.returncode, done.stderr, (pod.checkout / "installed").exists()

    return run


@pytest.mark.ci
@pytest.mark.parametrize(
    ("script", "arguments", "variables"),
    [("gpu_node.sh", [], {}), ("gpu_node.sh", ["--dry-run"], {}), ("slurm.sbatch", [], {"SLURM_JOB_ID": "7"})],
)
def test_the_other_launchers_install_nothing_after_a_mistake(local, pod, script, arguments, variables):
    write_script(pod.checkout / ".venv/bin/python", PYTHON)
    status, said, installed = local(script, *arguments, "--config.tasks.train=taks", **variables)
    assert (status, installed) == (2, False) and "taks" in said, said


@pytest.mark.ci
def test_a_new_gpu_machine_checks_as_soon_as_it_can(local):
    status, said, installed = local("gpu_node.sh", "--config.tasks.train=taks")
    assert (status, installed) == (2, True) and "taks" in said and "Nothing was started" in said, said


@pytest.mark.ci
def test_outside_a_job_the_slurm_script_only_checks(local, pod):
    assert local("slurm.sbatch")[::2] == (2, False)
    write_script(pod.checkout / ".venv/bin/python", PYTHON)
    status, said, installed = local("slurm.sbatch", *flags(QUICK))
    assert (status, installed) == (0, False) and "tasks.train (2 tasks)" in said and "sbatch" in said, said
