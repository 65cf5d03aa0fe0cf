"""setup.sh and the Slurm template, with stand-ins for the programs that they call."""

import shutil
import subprocess

import pytest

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


@pytest.mark.parametrize(
    ("status", "starts", "requeued"), [(0, 1, False), (2, 1, False), (143, 1, True), (1, 4, False)]
)
def test_slurm_restarts_by_exit_status(run, tmp_path, status, starts, requeued):
    report = "$HS_JAX_COORDINATOR $HS_JAX_PROCESS_ID/$HS_JAX_PROCESSES ${JAX_PLATFORMS:-unset} $2"
    report += " $XLA_PYTHON_CLIENT_MEM_FRACTION"
    programs = {
        "launch/setup.sh": "",
        ".venv/bin/hs-jax": f'echo "{report}"; exit {status}',
        "bin/srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=1 "$@"',
        "bin/scontrol": 'case $2 in hostnames) echo a; echo b ;; node) echo NodeAddr=$3-ib X ;; *) echo "$*" ;; esac',
    }
    slurm = {"SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "4"}
    result = run("launch/slurm.sbatch", "train", "it's $a *", programs=programs, JAX_PLATFORMS="cpu", **slurm)
    assert result.returncode == status, result.stderr
    assert result.stdout.splitlines() == ["a-ib:8476 1/2 unset it's $a * 0.9"] * starts + ["requeue 7"] * requeued
