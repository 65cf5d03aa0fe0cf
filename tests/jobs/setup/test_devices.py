"""A run gets the backend and the share of its memory that were asked for."""

import importlib.util
import logging
import os
import subprocess
from unittest import mock

import jax
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.jobs.setup.devices import checked_backend, examine_devices
from hs_jax.learning.kernels.gpu_memory import ask_for_gpu_memory
from tests.support.offline import NO_NETWORK
from tests.support.runs import HS_JAX

OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


@pytest.fixture
def asked_for_cuda():
    """JAX has started already, and stays where it is."""
    if jax.default_backend() != "cpu":
        pytest.skip("there is an accelerator")
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cuda,cpu")
    yield
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_command_does_not_fall_back_to_the_cpu(asked_for_cuda, tmp_path, capsys, dtype):
    with mock.patch("hs_jax.jobs.serving.run.open_engine", side_effect=AssertionError):
        assert (
            main(["serve", "--model=nano", "--port=0", f"--workdir={tmp_path}", f"--config.model.dtype={dtype}"]) == 2
        )
    assert "driver 580" in capsys.readouterr().err
    assert examine_devices().required


def test_a_plugins_failure_is_the_cause_and_no_traceback(asked_for_cuda, caplog):
    def start():
        logging.getLogger("jax._src.xla_bridge").error("Plugin error", exc_info=RuntimeError("cuInit(0) failed"))
        raise RuntimeError("Backend 'cuda' is not in the list of known backends")

    with mock.patch("jax.default_backend", start), pytest.raises(UserError, match="cuInit"):
        checked_backend()
    assert not caplog.records


@pytest.mark.ci
@pytest.mark.parametrize(("platforms", "advice"), [("cuda,cpu", "driver 580"), ("tpu", "[tpu]")])
def test_training_stops_without_its_accelerator(bubblewrap, tmp_path, platforms, advice):
    if jax.default_backend() != "cpu" or importlib.util.find_spec("libtpu"):
        pytest.skip("there may be an accelerator")
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    command = ["sft", "--config.model.path=nano", f"--config.sft.data={chats}", f"--workdir={tmp_path}/run"]
    environment = os.environ | {"JAX_PLATFORMS": platforms, "TPU_SKIP_MDS_QUERY": "1"}
    run = subprocess.run([*NO_NETWORK, *HS_JAX, *command], env=environment, capture_output=True, text=True)
    assert (run.returncode, advice in run.stderr, "Traceback" in run.stderr) == (2, True, False), run.stderr


@pytest.mark.parametrize(
    ("given", "share"), [({}, 0.9), ({NEW: "0.5"}, 0.5), ({OLD: "0.6"}, 0.6), ({OLD: "", NEW: ""}, 0.9)]
)
def test_jax_takes_the_users_share_of_memory_under_either_name(given, share):
    with mock.patch.dict(os.environ, given, clear=True):
        ask_for_gpu_memory()
        assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == share
