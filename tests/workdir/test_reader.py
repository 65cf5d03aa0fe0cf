import errno
from pathlib import Path
from unittest import mock

import pytest

import hs_jax
from hs_jax.core.trajectory.store import write_episodes
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import TASK_NOTES, TASKS
from hs_jax.workdir.reader import StoredRun
from hs_jax.workdir.writer import Workdir
from tests.support.workdirs import episode, write_config, write_rows


def test_damage_stops_a_strict_reader_and_is_noted_by_a_lenient_one(tmp_path):
    write_rows(log := tmp_path / "metrics.jsonl", {"step": 1}, {"step": "second"}, {"step": 3.0})
    log.write_bytes(log.read_bytes() + b'\0\0\n{"format_version": 1, "st')
    with pytest.raises(hs_jax.UserError, match=r"metrics\.jsonl, line 2 is no valid metrics record"):
        StoredRun(tmp_path).read_metrics()
    damaged = {}
    assert [repr(row["step"]) for row in StoredRun(tmp_path, damaged).read_metrics()] == ["1", "3"]
    assert damaged == {str(log): {2, 4}}


def test_a_file_that_cannot_be_read_is_not_taken_for_a_damaged_one(tmp_path):
    write_rows(tmp_path / TASKS, {})
    refusal = OSError(errno.EACCES, "Permission denied", TASKS)
    with mock.patch.object(Path, "open", side_effect=refusal), pytest.raises(hs_jax.UserError, match="Permission"):
        Folder(tmp_path, damaged={}).record(TASKS, TASK_NOTES)


def test_a_resume_forgets_only_what_a_run_writes(tmp_path):
    ours = ["episodes/step_000003.jsonl", "eval/step_000003/results.jsonl"]
    theirs = ["episodes/step_000003/notes.txt", "eval/step_000003.jsonl", "plots/step_000003.jsonl"]
    for name in (*ours, *theirs):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    Workdir(write_config(tmp_path, "train")).forget_after(2)
    assert [name for name in (*ours, *theirs) if (tmp_path / name).exists()] == theirs


def test_a_file_named_episodes_hides_none_beside_it(tmp_path):
    write_episodes(tmp_path / "a.jsonl", [episode("s/a", "base", 1.0)])
    (tmp_path / "episodes").write_text("notes")
    assert [one.task for one in hs_jax.read_episodes(tmp_path)] == ["s/a"]


def test_episodes_that_were_saved_with_other_line_ends_are_not_taken_for_one_torn_line(tmp_path):
    write_episodes(path := tmp_path / "a.jsonl", [episode(task, "base", 1.0) for task in "ab"])
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    assert [one.task for one in hs_jax.read_episodes(path)] == ["a", "b"]
