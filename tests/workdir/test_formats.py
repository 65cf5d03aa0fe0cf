import json
import shutil
from pathlib import Path

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.files.formats import VERSIONS
from hs_jax.workdir.results import ResultLog
from tests.support.workdirs import episode

STORED = Path(__file__).parents[1] / "release/stored_v1_unfinished"


def versions_in(log):
    return [json.loads(line)["format_version"] for line in log.read_text().splitlines()]


def test_episodes_can_get_a_new_version_while_the_other_files_keep_theirs(tmp_path, monkeypatch, capsys):
    run = shutil.copytree(STORED / "killed_eval", tmp_path / "run")
    with monkeypatch.context() as later_release:
        later_release.setitem(VERSIONS, "episode", VERSIONS["episode"] + 1)
        ResultLog(run, ()).add(episode("s/new", "S2T2O2C2W2", 1.0))
        assert versions_in(run / "episodes/episodes.jsonl") == [1, 1, 1, 1, VERSIONS["episode"]]
        assert versions_in(run / "results.jsonl") == [VERSIONS["result"]] * 5
        assert len(list(hs_jax.read_episodes(run))) == 5
        assert main(["report", str(run)]) == 0
        assert "damaged record" not in (run / "report.html").read_text()
    assert main(["report", str(run)]) == 2
    assert "episodes.jsonl, line 5 has format" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "file"),
    [("run", "config.json"), ("metrics", "metrics.jsonl"), ("result", "results.jsonl"), ("tasks", "tasks.json")],
)
def test_each_file_is_held_to_the_version_of_its_own_kind(tmp_path, monkeypatch, capsys, kind, file):
    monkeypatch.setitem(VERSIONS, kind, 0)
    assert main(["report", str(STORED / "killed_run"), f"--out={tmp_path}/a.html"]) == 2
    message = capsys.readouterr().err
    assert file in message and "Upgrade it" in message
