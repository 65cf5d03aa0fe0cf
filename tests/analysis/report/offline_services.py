"""Google's client against the stand-in for GCS, and the real wandb in its offline mode."""

import json
import struct
import sys

import pytest

from hs_jax.analysis.report.write import leave_report
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.core.files import bucket
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.workdir.tracking import tracking
from hs_jax.workdir.writer import Workdir
from tests.support.gcs import serving_gcs
from tests.support.offline import check_offline
from tests.support.runs import flags, metrics, short_run, using_devices
from tests.support.scripted import settings_with
from tests.support.tasks import write_task
from tests.support.workdirs import episode, write_config, write_results, write_rows

KEY = "0123456789" * 4


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    check_offline()
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": KEY}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def test_a_run_in_a_bucket_gets_the_page_that_its_local_copy_would(tmp_path, monkeypatch):
    def fill(folder):
        write_config(folder, "train")
        write_rows(folder / "metrics.jsonl", {"step": 1, "reward_mean": 0.5})
        write_episodes(Workdir(folder).episodes_of(1), [episode("s/a", "S0T0O0C0W0", 1, step=1)])
        write_results(folder / "eval" / "step_000000", [episode("s/b", "S0T0O0C0W0", 0)])
        return folder

    assert main(["report", str(fill(tmp_path / "run"))]) == 0
    expected = (tmp_path / "run" / "report.html").read_bytes()
    monkeypatch.chdir(tmp_path)
    with serving_gcs() as (server, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        bucket._client.cache_clear()
        with (workdir := Workdir("gs://bucket/run")).lock():
            fill(workdir.path)
            leave_report(workdir)
        assert bucket.BucketPath.parse("gs://bucket/run/report.html").read_bytes() == expected
        server.requests.clear()
        assert main(["report", "gs://bucket/run"]) == 0
        assert {method for method, _ in server.requests} == {"GET", "READ"}
    assert (tmp_path / "report.html").read_bytes() == expected


def logged_rows(file):
    """The file is a LevelDB log of protocol buffers, after a header. A short run fills less than one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()[7:]
    while data:
        _, length, is_whole = struct.unpack_from("<IHB", data)
        assert is_whole == 1
        record, data = Record.FromString(data[7 : 7 + length]), data[7 + length :]
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_training_logs_its_metrics_and_leaves_a_report(tiny_model, tmp_path):
    suite, run = write_task(tmp_path / "suite" / "a").parent, tmp_path / "run"
    write_task(suite / "b")
    with using_devices(1):
        assert main(["train", f"--workdir={run}", *flags(short_run(tiny_model, suite, {"wandb.project": "p"}))]) == 0
    (file,) = run.glob("wandb/*/*.wandb")
    keys = ("step", "reward_mean", "gradient_norm")
    assert [[row[key] for key in keys] for row in logged_rows(file)] == [[row[k] for k in keys] for row in metrics(run)]
    assert not any(KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert "Training reward" in (run / "report.html").read_text()


def test_without_the_package_the_fix_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with (
        pytest.raises(UserError, match=r"\.\[wandb\]"),
        tracking(settings_with({"wandb.project": "p"}), Workdir(tmp_path)),
    ):
        pass
