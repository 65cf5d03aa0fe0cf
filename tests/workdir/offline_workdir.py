"""The lease and the mirror, through Google's client, against the stand-in for GCS."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hs_jax
from hs_jax.core.errors import UserError
from hs_jax.core.files import bucket
from hs_jax.core.files.bucket import BucketPath
from hs_jax.core.files.logs import write_whole
from hs_jax.core.settings import ModelSettings
from hs_jax.jobs.setup.models import locate_model
from hs_jax.workdir import lease, mirror
from hs_jax.workdir.lease import EXPIRY_SECONDS, Lease
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.writer import Workdir
from tests.support.processes import wait_until

RUN = "gs://bucket/run"
CONFIG = b'{"format_version": 1, "command": "train", "config": {}}'


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.01)


def taken_lease():
    held = Lease(BucketPath.parse(RUN))
    held.take()
    return held


def wait_for_polls(gcs):
    gcs.requests.clear()
    wait_until(lambda: gcs.requests.count(("GET", "run/.lock")) >= 3)


def test_a_live_run_keeps_a_newcomer_out_until_it_ends(gcs, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    with Workdir(RUN).lock(), pytest.raises(UserError, match=f"Another run is using {RUN}: process"):
        taken_lease()
    assert gcs.files("run") == {}


@pytest.mark.parametrize("skew", [-1e8, 1e8])
def test_a_dead_holder_is_waited_out_by_the_clock_of_the_bucket(gcs, capsys, skew):
    gcs.clock_offset = skew
    dead = taken_lease()
    with ThreadPoolExecutor() as pool:
        newcomer = pool.submit(taken_lease)
        gcs.clock_offset += EXPIRY_SECONDS / 2
        wait_for_polls(gcs)
        assert not newcomer.done()
        gcs.clock_offset += EXPIRY_SECONDS / 2
    assert f"locked by {dead.holder}. Waiting" in capsys.readouterr().err
    with pytest.raises(UserError, match="lost its lock"):
        dead.renew()
    dead.release()
    newcomer.result().renew()


@pytest.mark.parametrize("stale", [False, True])
def test_of_those_who_see_a_free_lease_at_once_one_wins(gcs, monkeypatch, stale):
    if stale:
        taken_lease()
        gcs.clock_offset += EXPIRY_SECONDS
    together, write = threading.Barrier(4), BucketPath.write

    def write_together(path, *arguments):
        together.wait(60)
        return write(path, *arguments)

    monkeypatch.setattr(BucketPath, "write", write_together)
    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(taken_lease) for _ in range(4)]]
    assert sorted(str(error)[:11] for error in errors) == [*["Another run"] * 3, "None"]


def test_a_run_that_lost_its_lease_writes_nothing(gcs):
    workdir = Workdir(RUN)
    with pytest.raises(UserError, match="lost its lock"), workdir.lock():
        workdir.metrics.write_text("{}\n")
        gcs.clock_offset += EXPIRY_SECONDS
        successor = taken_lease()
        workdir.sync()
    assert list(gcs.files("run")) == [".lock"]
    successor.renew()


def test_a_run_that_lost_its_lease_is_stopped_though_it_never_syncs(gcs, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    with pytest.raises(UserError, match="lost its lock"), Workdir(RUN).lock():
        gcs.put("run/.lock", b"")
        wait_until(lambda: False, seconds=60)


def test_a_file_that_another_wrote_is_not_overwritten(gcs):
    workdir = Workdir(RUN)
    with pytest.raises(UserError, match=f"changed {RUN}/metrics"), workdir.lock():
        workdir.metrics.write_text("ours\n")
        gcs.put("run/metrics.jsonl", b"theirs\n")
    assert gcs.files("run") == {"metrics.jsonl": b"theirs\n"}


@pytest.mark.parametrize("fault", [429, 503, "lost"])
def test_passing_failures_are_retried(gcs, fault):
    gcs.fault = lambda *request: fault if gcs.requests.count(request) == 1 else None
    workdir = Workdir(RUN)
    with workdir.lock():
        (workdir.path / "config.json").write_bytes(CONFIG)
    assert gcs.files("run") == {"config.json": CONFIG}


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [("gs://absent/run", None, "bucket absent exists"), (RUN, 403, "No permission"), (RUN, 503, "Cannot reach")],
)
def test_lasting_failures_are_explained(gcs, monkeypatch, url, status, message):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 0.01)
    gcs.fault = lambda *request: status
    with pytest.raises(UserError, match=message), Workdir(url).lock():
        pass
    with pytest.raises(UserError, match=message):
        list(hs_jax.read_episodes(url))


def test_missing_credentials_are_explained(gcs, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with pytest.raises(UserError, match="No credentials"):
        StoredRun(RUN).read_record()


def test_an_image_that_is_stored_during_a_sync_goes_up_before_its_episode(gcs, monkeypatch):
    workdir, read = Workdir(RUN), mirror._whole_content

    def read_late(path):
        write_whole(workdir.path / "images/a.png", b"pixels")
        return read(path)

    with workdir.lock():
        write_whole(workdir.path / "episodes/episodes.jsonl", ["1\n"])
        monkeypatch.setattr(mirror, "_whole_content", read_late)
        gcs.requests.clear()
        workdir.sync()
        posted = [name for method, name in gcs.requests if method == "POST"]
    assert posted == ["run/.lock", "run/images/a.png", "run/episodes/episodes.jsonl"]


def test_only_changes_are_uploaded_with_episodes_before_their_index(gcs):
    workdir = Workdir(RUN)

    def uploads():
        gcs.requests.clear()
        workdir.sync()
        return [name.removeprefix("run/") for method, name in gcs.requests if method == "POST"]

    with workdir.lock():
        for name in ("results.jsonl", "episodes/step_000001.jsonl", "config.json", "model/a"):
            write_whole(workdir.path / name, ["1\n"])
        assert uploads() == [".lock", "config.json", "episodes/step_000001.jsonl", "model/a", "results.jsonl"]
        assert not workdir.episodes_of(1).exists()
        with (workdir.path / "results.jsonl").open("a") as file:
            file.write("2\nhalf a li")
        shutil.rmtree(workdir.model)
        assert uploads() == [".lock", "results.jsonl"]
    assert gcs.files("run") == {"config.json": b"1\n", "episodes/step_000001.jsonl": b"1\n", "results.jsonl": b"1\n2\n"}


def test_files_are_uploaded_in_the_background_and_after_ctrl_c(gcs, monkeypatch):
    monkeypatch.setattr(mirror, "SYNC_SECONDS", 0.01)
    workdir, large = Workdir(RUN), b"0123456789\n" * 10**6  # Over 8 MiB, the client uploads in another way.
    with pytest.raises(KeyboardInterrupt), workdir.lock():
        (workdir.path / "config.json").write_bytes(CONFIG)
        wait_until(lambda: gcs.files("run").get("config.json") == CONFIG)
        (workdir.path / "results.jsonl").write_bytes(large)
        raise KeyboardInterrupt
    assert gcs.files("run") == {"config.json": CONFIG, "results.jsonl": large}


def test_a_resume_fetches_what_it_needs_and_forgets_what_it_never_fetched(gcs):
    kept = ["config.json", "model/a", "episodes/step_000001.jsonl", "eval/step_000000/a", "eval/step_000001/a"]
    kept += ["notes.txt", "model/../../outside", "model/", "compiled/a", "checkpoints/1/commit_success.txt"]
    for name in [*kept, "episodes/step_000002.jsonl", "eval/step_000002/a", "checkpoints/2/params/a"]:
        gcs.put(f"run/{name}", CONFIG)
    workdir = Workdir(RUN)
    with workdir.lock():
        workdir.forget_after(1)
        assert (workdir.evaluation_of(1) / "a").read_bytes() == CONFIG
        assert not workdir.evaluation_of(2).exists()
    downloads = [name for method, name in gcs.requests if method == "READ"]
    assert downloads == ["run/config.json", "run/model/a", "run/eval/step_000001/a"]
    assert sorted(gcs.files("run")) == sorted(kept)


def test_half_a_download_is_never_uploaded(gcs, monkeypatch):
    stored = {"config.json": CONFIG, "episodes/episodes.jsonl": b"1\n2\n"}
    for name, content in stored.items():
        gcs.put(f"run/{name}", content)
    write = Path.write_bytes

    def until_ctrl_c(path, data):
        if path.parent.name == "episodes":
            write(path, data[:2])
            raise KeyboardInterrupt
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", until_ctrl_c)
    with pytest.raises(KeyboardInterrupt), Workdir(RUN).lock():
        pass
    assert gcs.files("run") == stored


def test_a_reader_finds_the_whole_checkpoints_without_a_lock(gcs):
    gcs.put("run/config.json", CONFIG)
    gcs.put("run/model/a", b"a")
    for name in ("2/commit_success.txt", "10/commit_success.txt", "11/params/commit_success.txt"):
        gcs.put(f"run/checkpoints/{name}", b"")
    model = locate_model(ModelSettings(path=f"{RUN}/"))
    assert pickle.loads(pickle.dumps(model.workdir)).kept_steps() == [2, 10]
    assert (model.folder / "a").read_bytes() == b"a"
    assert (model.step, model.workdir.kept_steps()) == (10, [2, 10])
    assert (str(model.workdir.checkpoints), model.workdir.compiled) == (f"{RUN}/checkpoints", f"{RUN}/compiled")
    assert {method for method, _ in gcs.requests} == {"GET", "READ"}


def test_a_folder_that_is_no_workdir_is_left_alone(gcs):
    gcs.put("run/checkpoints/1/theirs", b"")
    with pytest.raises(UserError, match=f"{RUN} is no run's workdir, yet holds checkpoints"), Workdir(RUN).lock():
        pass
    with pytest.raises(UserError, match="Copy any other model"):
        locate_model(ModelSettings(path=RUN))
    assert list(gcs.files("run")) == ["checkpoints/1/theirs"]
