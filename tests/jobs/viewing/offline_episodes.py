"""Google's client against the stand-in for GCS."""

import shutil
from pathlib import Path

from hs_jax.cli.main import main
from hs_jax.core.files import bucket
from hs_jax.workdir.writer import Workdir
from tests.support.gcs import serving_gcs
from tests.support.offline import check_offline

RUN = Path(__file__).parents[2] / "release" / "stored_v1" / "run"


def test_a_run_in_a_bucket_is_shown_as_its_local_copy_is(monkeypatch, capsys):
    def printed(run):
        assert [main(["episodes", str(run), *words]) for words in ([], ["--eval"], ["--show=2:1"])] == [0, 0, 0]
        return capsys.readouterr().out

    check_offline()
    with serving_gcs() as (server, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        bucket._client.cache_clear()
        with (workdir := Workdir("gs://bucket/run")).lock():
            shutil.copytree(RUN, workdir.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoints"))
        server.requests.clear()
        assert printed("gs://bucket/run") == printed(RUN) != ""
        assert {method for method, _ in server.requests} == {"GET", "READ"}
