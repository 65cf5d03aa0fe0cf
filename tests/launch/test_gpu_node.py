"""gpu_node.sh, with stand-ins for the trainer, the servers, nvidia-smi and Docker."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import gcloud, programs
from tests.support.pod import ROOT, Launch, link_tools, print_share, write_script
from tests.support.processes import wait_until
from tests.support.programs import command_lines, starts_of

PYTHON = "--sglang-python=sglang-python"
SHARE = {"chips": 4, "tensor": 2, "model": "a/b", "dtype": "bfloat16", "context": 108, "exports": "run/exports"}


@pytest.fixture
def start(tmp_path):
    checkout = tmp_path / "my checkout"
    shutil.copytree(ROOT / "launch", checkout / "launch")
    link_tools(tmp_path / "bin")
    write_script(checkout / "launch/setup.sh", "")
    write_script(checkout / ".venv/bin/hs-jax", programs.TRAINER)
    for name, text in {"sglang-python": programs.SERVER, "docker": programs.DOCKER, "nvidia-smi": "seq 0 7"}.items():
        write_script(tmp_path / "bin" / name, text)

    def start(*arguments, share=SHARE, **variables):
        write_script(checkout / ".venv/bin/python", print_share(share) if isinstance(share, dict) else share)
        variables |= {"PATH": str(tmp_path / "bin"), "SHARED": str(tmp_path), "HOME": str(tmp_path)}
        variables |= {"FAKE_VM": f"{tmp_path}/node/", "_HS_JAX_POLL": "0.05"}
        bash = os.environ.get("HS_JAX_TEST_BASH", "bash")
        command = [bash, checkout / "launch/gpu_node.sh", "train", "--workdir", "run", *arguments]
        with (log := tmp_path / "log").open("w") as file:
            process = subprocess.Popen(
                command, cwd=tmp_path, env=variables, stdout=file, stderr=file, start_new_session=True
            )
        return Launch(process, log)

    yield start
    try:
        wait_until(lambda: not gcloud.processes_in(tmp_path / "node"))
    finally:
        gcloud.destroy_vms(tmp_path / "node")


def gpus_of(parts):
    return sorted(part.variables["CUDA_VISIBLE_DEVICES"] for part in parts)


def test_the_parts_get_their_own_gpus_and_a_dead_server_comes_back(start, tmp_path):
    override = "--config.a=it's  $a *\n"
    launch = start(PYTHON, override, "--sglang-flag=--dtype=float16", JAX_PLATFORMS="cpu", HS_JAX_TOKEN="old")
    [trainer], servers = starts_of(tmp_path, "trainer", 1), starts_of(tmp_path, "server", 2)
    assert gpus_of([trainer, *servers]) == ["0,1,2,3", "4,5", "6,7"]
    fractions = [part.variables.get("XLA_PYTHON_CLIENT_MEM_FRACTION") for part in [trainer, *servers]]
    assert fractions == ["0.9", None, None]
    assert [part.variables.get("JAX_PLATFORMS") for part in [trainer, *servers]] == ["cuda,cpu", None, None]
    assert trainer.arguments[:3] == ["train", "--workdir=run", override] and trainer.variables["PWD"] == str(tmp_path)
    assert trainer.flag("config.sglang.exports") == str(tmp_path / "run/exports")
    urls = sorted(f"http://127.0.0.1:{server.flag('port')}" for server in servers)
    assert trainer.flag("config.sglang.servers").split(",") == urls and len(set(urls)) == 2
    wanted = {"host": "127.0.0.1", "tp-size": "2", "model-path": "a/b", "context-length": "108", "dtype": "float16"}
    assert all({name: server.flag(name) for name in wanted} == wanted for server in servers)
    assert not any("--enable-return-routed-experts" in server.arguments for server in servers)
    [token] = {part.variables["HS_JAX_TOKEN"] for part in [trainer, *servers]}
    assert len(token) == 64 and not any(token.encode() in line for line in command_lines())

    os.kill(servers[0].pid, signal.SIGKILL)
    again = starts_of(tmp_path, "server", 3)[2]
    assert (again.arguments, gpus_of([again])) == (servers[0].arguments, gpus_of(servers[:1]))
    (tmp_path / "finish").write_text("5")
    assert launch.wait() == 5 and "[sglang-1] serving" in launch.output and token not in launch.output


def test_servers_are_told_to_record_routes_if_the_run_replays_them(start):
    launch = start(PYTHON, "--dry-run", share=SHARE | {"routes": 1})
    assert launch.wait() == 0 and launch.output.count("--enable-return-routed-experts") == 2


@pytest.mark.parametrize(("sign", "sglang"), [(signal.SIGTERM, PYTHON), (signal.SIGINT, "--sglang-image=my/image")])
def test_a_signal_lets_the_trainer_save_while_the_servers_still_run(start, tmp_path, sign, sglang):
    launch = start(sglang, share=SHARE | {"chips": 2}, CUDA_VISIBLE_DEVICES="7,GPU-ab,2")
    [trainer], [server] = starts_of(tmp_path, "trainer", 1), starts_of(tmp_path, "server", 1)
    assert gpus_of([trainer]) == ["7"] and server.variables["HS_JAX_TOKEN"] == trainer.variables["HS_JAX_TOKEN"]
    assert gpus_of([server]) == ["GPU-ab,2"] if sglang == PYTHON else '"device=GPU-ab,2"' in server.arguments
    assert launch.close(sign) == 143, launch.output
    assert (tmp_path / "saved").read_text() == "saved beside a server\n"


def test_only_ctrl_c_cuts_a_checkpoint_short(start, tmp_path):
    slow = programs.TRAINER.replace("sleep 0.2", "echo saving; sleep 600")
    write_script(tmp_path / "my checkout/.venv/bin/hs-jax", slow)
    launch = start(share={"chips": 0})
    starts_of(tmp_path, "trainer", 1)
    launch.process.terminate()
    launch.wait_for("saving")
    launch.process.terminate()
    assert launch.close(signal.SIGINT) == 130, launch.output


def test_nothing_outlives_a_killed_script(start, tmp_path):
    write_script(tmp_path / "my checkout/.venv/bin/hs-jax", programs.TRAINER.replace("sleep 600 &", ""))
    launch = start(PYTHON)
    starts_of(tmp_path, "trainer", 1), starts_of(tmp_path, "server", 2)
    launch.process.kill()
    launch.wait()
    wait_until(lambda: not gcloud.processes_in(tmp_path / "node"))
    assert (tmp_path / "saved").exists()


def test_a_server_that_never_stays_up_ends_the_run(start, tmp_path):
    (tmp_path / "broken").touch()
    launch = start(PYTHON, share=SHARE | {"chips": 2})
    assert (launch.wait(), len(starts_of(tmp_path, "server"))) == (1, 4), launch.output
    assert "last with status 7" in launch.output


def test_pytorch_sglang_gets_the_token_as_its_key(start, tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text(
        "import os, signal, sys\n"
        "token, admin = os.environ['HS_JAX_TOKEN'], os.environ['SGLANG_ADMIN_API_KEY']\n"
        "print(__name__, (sys.argv[-1], admin) == (f'--api-key={token}', token), flush=True)\nsignal.pause()"
    )
    launch = start(f"--sglang-python={sys.executable}", share=SHARE | {"chips": 2})
    launch.wait_for("[sglang-0] __main__ True")
    (tmp_path / "finish").write_text("0")
    assert launch.wait() == 0


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {}, "--sglang-python=PATH"),
        ([f"--sglang-python={sys.executable}"], {}, "has no package sglang"),
        ([PYTHON], {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "leaves the trainer none"),
        ([PYTHON], {"CUDA_VISIBLE_DEVICES": ""}, "No GPU"),
        ([PYTHON], {"CUDA_VISIBLE_DEVICES": "0,1,2,3,0"}, "twice"),
        ([PYTHON], {"share": "echo 'Unknown config key' >&2; exit 2"}, "Unknown config key"),
        (["--sglang-pyton=a"], {}, "Unknown argument"),
    ],
)
def test_a_mistake_starts_nothing(start, tmp_path, flags, variables, message):
    launch = start(*flags, **variables)
    assert launch.wait() == 2 and message in launch.output, launch.output
    assert not list(tmp_path.glob("*.start"))


def test_a_dry_run_on_a_laptop_is_told_how_to_name_gpus(start, tmp_path):
    write_script(tmp_path / "bin/nvidia-smi", "exit 127")
    launch = start("--dry-run")
    assert launch.wait() == 2 and "name the GPUs: CUDA_VISIBLE_DEVICES=" in launch.output


@pytest.mark.parametrize(
    ("given", "added"), [({}, ["XLA_PYTHON_CLIENT_MEM_FRACTION=0.9"]), ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, [])]
)
def test_without_a_share_the_trainer_has_every_gpu_and_one_memory_fraction(start, given, added):
    launch = start("--dry-run", share={"chips": 0}, **given)
    assert launch.wait() == 0
    variables = ["CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7", "JAX_PLATFORMS=cuda,cpu", *added]
    assert shlex.split(launch.output) == [*variables, "hs-jax", "train", "--workdir=run"]


def test_a_dry_run_reads_a_real_config_without_jax(start, tmp_path):
    (tmp_path / "jax.py").write_text("raise SystemExit('JAX was imported')")
    python = f'PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.quote(sys.executable)} "$@"'
    launch = start(PYTHON, "--dry-run", "--config=quickstart", "--config.sglang.chips=3", share=python)
    assert launch.wait() == 0, launch.output
    assert re.findall(r"CUDA_VISIBLE_DEVICES=(\S+)", launch.output) == ["5", "6", "7", "0,1,2,3,4"]
    assert not list(tmp_path.glob("*.start")) and not (tmp_path / "run").exists()


@pytest.mark.ci
def test_nothing_starts_when_jax_would_run_on_the_cpu(start, tmp_path):
    python = f'PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.quote(sys.executable)} "$@"'
    launch = start(PYTHON, "--config=quickstart", "--config.sglang.chips=1", share=python, CUDA_VISIBLE_DEVICES="98,99")
    assert launch.wait() == 2 and "driver 580" in launch.output, launch.output
    assert not list(tmp_path.glob("*.start"))
