"""setup.sh and the Slurm template, with stand-ins for the programs that they call."""

import shutil
import subprocess

import pytest
import yaml

from tests.support.pod import ROOT, link_tools, write_script


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    link_tools(tmp_path / "bin", "bash cat dirname env grep mktemp realpath rm sed uname wc")

    def run(*command, programs, **variables):
        for name, text in programs.items():
            write_script(tmp_path / name, text)
        variables["PATH"] = str(tmp_path / "bin")
        return subprocess.run(["bash", *command], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("error", "updates"), [("Could not get lock /var/lib/apt/lists/lock", 3), ("404", 1)])
def test_setup_waits_for_a_lock_but_not_for_a_dead_source(run, tmp_path, error, updates):
    apt = f'echo "$*" >>calls; [[ $1 == update ]] && (($(wc -l <calls) > 2)) || {{ echo "E: {error}" >&2; exit 100; }}'
    result = run("launch/setup.sh", programs={"bin/apt-get": apt, "bin/sudo": '"$@"', "bin/sleep": ""})
    *waited, install = (tmp_path / "calls").read_text().splitlines()
    assert waited == ["update -qq"] * updates
    assert "DPkg::Lock::Timeout" in install and "bubblewrap" in install
    assert result.returncode == 2 and "Have an administrator install" in result.stderr


@pytest.fixture
def slurm(run):
    def submit(hs_jax, *arguments, python="", **variables):
        programs = {
            "launch/setup.sh": "",
            ".venv/bin/python": python,
            ".venv/bin/hs-jax": hs_jax,
            "bin/srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=1 "$@"',
            "bin/scontrol": 'case $2 in hostnames) echo a; echo b ;; node) echo NodeAddr=$3-ib X ;; *) echo "$*"; esac',
        }
        job = {"SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "4"}
        return run("launch/slurm.sbatch", "train", *arguments, programs=programs, **job, **variables)

    return submit


@pytest.mark.parametrize(
    ("status", "starts", "requeued"), [(0, 1, False), (2, 1, False), (143, 1, True), (1, 4, False)]
)
def test_slurm_restarts_by_exit_status(slurm, status, starts, requeued):
    report = "$HS_JAX_COORDINATOR $HS_JAX_PROCESS_ID/$HS_JAX_PROCESSES ${JAX_PLATFORMS:-unset} $2"
    report += " $XLA_PYTHON_CLIENT_MEM_FRACTION"
    result = slurm(f'echo "{report}"; exit {status}', "it's $a *", JAX_PLATFORMS="cpu")
    assert result.returncode == status, result.stderr
    assert result.stdout.splitlines() == ["a-ib:8476 1/2 cuda,cpu it's $a * 0.9"] * starts + ["requeue 7"] * requeued


def test_slurm_starts_nothing_when_a_node_cannot_use_its_gpus(slurm):
    result = slurm("echo started", python='echo "$JAX_PLATFORMS $*"; exit 2')
    assert (result.returncode, result.stdout) == (2, "cuda,cpu -m hs_jax.cli.backend\n")


def test_slurm_adds_no_memory_fraction_to_the_users(slurm):
    assert slurm("env | grep MEM_FRACTION", XLA_CLIENT_MEM_FRACTION="0.5").stdout == "XLA_CLIENT_MEM_FRACTION=0.5\n"


def test_the_gke_pods_ask_for_their_tpus():
    [job] = yaml.safe_load((ROOT / "launch/gke.yaml").read_text())["spec"]["replicatedJobs"]
    [container] = job["template"]["spec"]["template"]["spec"]["containers"]
    assert {"name": "JAX_PLATFORMS", "value": "tpu,cpu"} in container["env"]
