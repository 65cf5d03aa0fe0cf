"""Tiers, and the fixtures that many tests share."""

import gc
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

from tests.support.compiler import quick_compiler

# Before any import reads them. Left to itself, JAX would look for a TPU, and libtpu for a metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads would spin against the other test processes.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["NO_GCE_CHECK"] = "true"  # Google's storage client would ask a metadata server for credentials too.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Many tests start Python.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ.update(quick_compiler() if os.environ["JAX_PLATFORMS"] == "cpu" else {})

import hypothesis
import jax
import pytest
from xdist.scheduler import LoadFileScheduling

from hs_jax.acting.browser.devtools import CHROMIUM
from hs_jax.acting.chat.template import load_template
from hs_jax.acting.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.acting.sandbox.kubernetes.cluster import close_clusters
from hs_jax.core.files.models import find_model
from hs_jax.core.settings import SandboxSettings
from tests.support.containers import IMAGE, podman
from tests.support.kube import programs, running_cluster
from tests.support.models import SMOLLM2, write_model
from tests.support.vision import write_seeing_qwen

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Or each lowered operation carries a Python stack.
gc.set_threshold(200_000, 10, 100)  # At Python's own pace, collecting garbage takes a tenth of the time.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would every program that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

TIERS = ["default", "ci", "full"]
TRAINING = "tests/jobs/training/"
LONGEST = [TRAINING, "tests/learning/"]  # They start first, or they would end alone.
MAPS = Path("/proc/self/maps")
MAPS_KEPT = 25_000  # Linux allows a process 65,530, and one file of tests can add 18,000.


class TrainingTogether(LoadFileScheduling):
    """The short runs share their programs, which every worker that has some of them would compile."""

    def _split_scope(self, nodeid):
        return TRAINING if nodeid.startswith(TRAINING) else super()._split_scope(nodeid)


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, default="default", help="each tier includes those before it")
    parser.addoption("--all-agents", action="store_true", help="also the agent CLIs that CI leaves out")
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for want of something")


def pytest_collection_modifyitems(config, items):
    later = TIERS[TIERS.index(config.getoption("tier")) + 1 :]
    if later and not config.getoption("all_agents"):
        later.append("all_agents")
    if jax.default_backend() == "cpu":
        later.append("accelerator")
    if "sglang" not in config.getoption("markexpr"):
        later.append("sglang")
    left_out = [item for item in items if any(map(item.get_closest_marker, later))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in LONGEST])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay, and the garbage collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_xdist_make_scheduler(config, log):
    """In the later tiers, training is too much for one worker."""
    if config.getoption("tier") == "default" and config.getoption("dist") == "loadfile":
        return TrainingTogether(config, log)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips") and not item.get_closest_marker("may_skip"):
        report.outcome, report.longrepr = "failed", f"Not allowed under --no-skips. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def one_compile_cache(tmp_path_factory):
    """For all the runs of the session, in place of the user's own."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    """A compiled program holds memory maps, and XLA crashes when none is left. Files share programs up to a point."""
    if sys.platform == "linux" and MAPS.read_bytes().count(b"\n") > MAPS_KEPT:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimised(monkeypatch):
    """For tests that compute more than they compile. The programs that they start get a user's compiler."""
    for name in quick_compiler():
        monkeypatch.delenv(name, raising=False)
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Qwen3 with Qwen's chat template, and a head wider than its tokenizer."""
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """A random Qwen3.5 with a vision tower."""
    return write_seeing_qwen(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def template(tiny_model):
    return load_template(tiny_model)


@pytest.fixture(scope="session")
def smollm2():
    return find_model(SMOLLM2, weights=True)


@pytest.fixture(scope="session")
def clawgym():
    if not os.environ.get("HS_JAX_CLAWGYM"):
        pytest.skip("set HS_JAX_CLAWGYM to a checkout of ClawGym/ClawGym-Agents")
    return Path(os.environ["HS_JAX_CLAWGYM"], "RL", "data")


@pytest.fixture(scope="session")
def bubblewrap():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")


@pytest.fixture(scope="session")
def chromium(bubblewrap):
    if not shutil.which(CHROMIUM):
        pytest.skip("run: WITH_BROWSER=1 launch/setup.sh test")


@pytest.fixture(scope="session")
def container():
    if not shutil.which("podman") or not podman("images", "--quiet", IMAGE):
        pytest.skip("run: tests/acting/sandbox/make_image.sh")
    return SandboxSettings(kind="podman", image=IMAGE, runtime=os.environ.get("HS_JAX_TEST_RUNTIME", "runc"))


@pytest.fixture(scope="module")
def cluster(container, tmp_path_factory):
    if os.geteuid() != 0 or not (programs() / ".complete").exists():
        pytest.skip("as root, run: tests/acting/sandbox/install_cluster.sh")
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running, mock.patch.dict(os.environ, running.variables):
        yield running
        close_clusters()


@pytest.fixture
async def sandbox(bubblewrap):
    async with BubblewrapSandbox(SandboxSettings(), "/root/workspace") as running:
        yield running
