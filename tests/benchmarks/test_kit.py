"""launch/accelerator.sh, with stages that misbehave and with its real ones at tiny sizes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.offline import NO_NETWORK
from tests.support.pod import ROOT

pytestmark = pytest.mark.ci

STAGES = ["kernels", "attention", "update", "sampling", "profile", "tune", "long-row", "flat"]
# Its child keeps a pipe open for as long as it lives.
HANGS = """
import subprocess, sys, tempfile, time
subprocess.Popen(["sleep", "600"], stdout=open(sys.argv[1], "w"))
print('{"scratch": "%s"}' % tempfile.mkdtemp())
time.sleep(600)
"""


def results(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


@pytest.fixture
def checkout(tmp_path):
    """With a wheel in it, and without the scripts that install from an index."""
    root = tmp_path / "a checkout"
    for name in ("benchmarks", "hs_jax"):
        shutil.copytree(ROOT / name, root / name)
    (root / "launch").mkdir()
    shutil.copy(ROOT / "launch/accelerator.sh", root / "launch")
    (root / ".wheels").mkdir()
    with zipfile.ZipFile(root / ".wheels/carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "NAME = 'carried'")
        wheel.writestr("carried-1.dist-info/METADATA", "Name: carried\nVersion: 1\nRequires-Dist: absent")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    return root


def start(checkout, *arguments, before=()):
    environment = {name: value for name, value in os.environ.items() if name != "VENV"} | {"PYTHON": sys.executable}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "inherited"}
    command = [*before, checkout / "launch/accelerator.sh", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=checkout.parent, env=environment, **pipes)


def test_a_stage_that_crashes_or_hangs_keeps_its_results_and_stops_no_other(tmp_path, capsys):
    import kit

    os.mkfifo(pipe := tmp_path / "pipe")
    held = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    crash = "import os, sys; print('{\"a\": 1}'); print(7); print('no memory', file=sys.stderr); os.abort()"
    stages = {
        "crashes": kit.Stage(["-c", crash]),
        "hangs": kit.Stage(["-c", HANGS, str(pipe)], seconds=3),
        "works": kit.Stage(["-c", "print('{\"b\": 0.123456789}')"]),
    }
    statuses = kit.run_stages(stages, tmp_path)
    assert statuses == {"crashes": "failed with exit status -6", "hangs": "stopped after 3 s", "works": "passed"}
    first, hung, last = results(tmp_path)[::2]
    assert (first, last) == ({"stage": "crashes", "a": 1}, {"stage": "works", "b": 0.123456789})
    assert {row["stage"]: row["status"] for row in results(tmp_path)[1::2]} == statuses
    assert not Path(hung["scratch"]).exists()
    os.set_blocking(held, True)
    assert os.read(held, 1) == b""
    assert {"7", "no memory"} <= set((tmp_path / "log.txt").read_text().splitlines())
    assert "| no memory" in capsys.readouterr().out


def test_named_stages_run_offline_on_the_carried_wheels_and_add_to_the_results(checkout, bubblewrap):
    stage = "import carried, hs_jax, json, os; print(json.dumps({'saw': [carried.NAME, hs_jax.__file__, %s]}))"
    (checkout / "benchmarks/attention.py").write_text(stage % "os.environ['JAX_PLATFORMS']")
    (checkout / "benchmarks/kernel_errors.py").write_text("raise SystemExit(3)")
    for arguments, status in [
        (["cpu", "--out=out", "kernels", "attention"], 1),
        (["cpu", "attention", "--out=out"], 0),
    ]:
        with start(checkout, *arguments, before=NO_NETWORK) as process:
            _, errors = process.communicate()
        assert process.returncode == status, errors
    seen = [row["saw"] for row in results(checkout.parent / "out") if "saw" in row]
    assert seen == [["carried", str(checkout / "hs_jax/__init__.py"), "cpu"]] * 2
    packages = (checkout.parent / "out/packages.txt").read_text().split()
    assert any(line.startswith("jax==") for line in packages) and "carried==1" not in packages


def test_a_result_is_stored_while_its_stage_runs_and_a_signal_ends_the_stage(checkout):
    stage = "import os, time; print('{\"pid\": %d}' % os.getpid()); time.sleep(600)"
    (checkout / "benchmarks/kernel_errors.py").write_text(stage)
    with start(checkout, "cpu", "--out=out") as process:
        shown = json.loads(process.stdout.readline())
        stored = results(checkout.parent / "out")
        process.terminate()
    assert stored == [shown] and process.returncode == 128 + signal.SIGTERM
    assert not Path(f"/proc/{shown['pid']}").exists()


@pytest.mark.parametrize(
    ("arguments", "tag", "said"),
    [
        (["gpu"], "py3-none-any", "cuda|tpu|cpu"),
        (["cpu", "updates"], "py3-none-any", "updates is no stage. Choose from " + ", ".join(STAGES)),
        (["cuda"], "py3-none-any", "JAX finds no cuda device"),
        (["cpu"], "cp27-cp27m-win32", "Gather the wheels for Python 3."),
    ],
)
def test_a_mistake_is_named_before_any_stage(checkout, arguments, tag, said):
    next(checkout.glob(".wheels/*")).rename(checkout / f".wheels/carried-1-{tag}.whl")
    with start(checkout, *arguments) as process:
        assert said in process.communicate()[1]
    assert process.returncode == 2 and not (checkout / "runs").exists()


@pytest.mark.full
def test_every_stage_is_rehearsed_without_a_network(checkout, bubblewrap, optimised):
    with start(checkout, "cpu", "--out=out", before=NO_NETWORK) as process:
        said = process.communicate()
    assert process.returncode == 0, said
    rows = results(checkout.parent / "out")
    assert [row["stage"] for row in rows if "status" in row] == STAGES
    assert {row["stage"] for row in rows if "status" not in row} == set(STAGES)
    compared = [row["name"] for row in rows if row.get("speedup")]
    assert compared == ["update-long", "update-shared", "rollout", "update-40k", "update-flat"]
    assert compared == [row["name"] for row in rows if "unchecked" in row]
    assert [row["table"] for row in rows if "line" in row] == ["ATTENTION", "MATMUL"]
    for row in [row for row in rows if "operations" in row]:
        assert 0 < row["busy"] <= 1 and (checkout.parent / f"out/{row['name']}.trace.json.gz").exists()


@pytest.mark.full
def test_the_gathered_wheels_are_those_that_the_machine_lacks_and_fit_in_64_mib_with_the_checkout(tmp_path):
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([tmp_path / "launch/wheels.sh"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    wheels = {wheel.name.partition("-")[0]: wheel.name for wheel in tmp_path.glob(".wheels/*")}
    assert {"hs_jax", "grain", "ml_collections", "pydantic"} <= wheels.keys() and "-cp312-" in wheels["pydantic_core"]
    assert not {"jax", "torch", "numpy", "orbax_checkpoint"} & wheels.keys()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 64 * 2**20
