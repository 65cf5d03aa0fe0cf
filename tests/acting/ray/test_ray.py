import os
import socket
from pathlib import Path

import pytest

from hs_jax.acting.ray.connection import check_address
from hs_jax.acting.ray.parcels import Depot, Packer
from hs_jax.core.errors import UserError
from hs_jax.jobs.setup.policy import acting_config_of
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir
from tests.support.offline import run_offline
from tests.support.scripted import settings_with


@pytest.mark.parametrize(
    "selection",
    [pytest.param("equal_local", marks=pytest.mark.ci), pytest.param("not equal_local", marks=pytest.mark.full)],
)
def test_on_a_real_cluster(bubblewrap, tmp_path, selection):
    run_offline(Path(__file__).with_name("offline_ray.py"), tmp_path, selection)


def test_a_wrong_address_is_told_at_once(monkeypatch):
    for address in ("auto", "ray://127.0.0.1:10001", "127.0.0.1:99999"):
        with pytest.raises(UserError, match="HOST:PORT"):
            check_address(address)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="nothing answers"):
            check_address(f"127.0.0.1:{deaf.getsockname()[1]}")


def test_beyond_loopback_a_token_is_needed(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *_: pytest.fail("it connected"))
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.raises(UserError, match="needs a token"):
        check_address("head.invalid:6379")


def test_the_address_may_change_and_is_not_inherited(tmp_path):
    workdir = Workdir(tmp_path)
    workdir.write_record(RunRecord.of("train", settings_with({"rollout.ray": "127.0.0.1:6379"}), {}))
    workdir.metrics.write_text('{"step": 1}\n')
    workdir.check_same_run(RunRecord.of("train", settings_with({}), {}))
    assert {"rollout.ray", "rollout.max_turns"} & acting_config_of(str(tmp_path)).keys() == {"rollout.max_turns"}


def test_a_copy_keeps_links_modes_and_times_and_is_made_once(tmp_path):
    (real := tmp_path / "real").mkdir()
    (real / "run.sh").write_text("echo")
    (real / "run.sh").chmod(0o750)
    os.utime(real / "run.sh", (0, 1234.5))
    (real / "python").symlink_to("/usr/bin/python3")
    (tmp_path / "link").symlink_to(real)
    (tmp_path / "private").write_text("not asked for")
    packer = Packer()
    chunks = list(packer.pack([tmp_path / "link", tmp_path / "missing"]))
    assert not list(packer.pack([real / "run.sh"]))

    first, second = Depot(tmp_path / "cache/run"), Depot(tmp_path / "cache/run")
    first.unpack(0, chunks)
    second.unpack(0, map(pytest.fail, ["fetched twice"]))
    copy = Path(f"{first.root}{tmp_path}")
    assert sorted(path.name for path in copy.iterdir()) == ["link", "real"]
    assert (copy / "link").resolve() == copy / "real"
    assert (copy / "link/python").readlink() == Path("/usr/bin/python3")
    status = (copy / "link/run.sh").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o750, 1234.5)
    first.close()
    assert copy.exists()
    second.close()
    assert not copy.exists()
