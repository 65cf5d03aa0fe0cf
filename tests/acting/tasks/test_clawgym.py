import json
from pathlib import Path

import pytest

from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.core.settings import TaskSettings
from tests.support.tasks import answer_checker, write_task

ROW = {
    "prompt": "Écris 42.",
    "input_files": [
        {"file_path": "input/a.txt", "content": "42"},
        {"file_path": "reward/test.py", "content": answer_checker("42")},
    ],
    "hook_code": "python reward/test.py /root/.openclaw/workspace",
    "origin_template": "---\nid: named\n---",
    "solution": "cp input/a.txt answer.txt",
}


def load_all(spec):
    catalog = Catalog(str(spec), TaskSettings())
    return {key: catalog.load(key) for key in catalog.entries}


def check(capsys, *arguments):
    status = main(["tasks", "check", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)["tasks"]


def test_check_reports_each_kind_of_task(tmp_path, capsys, bubblewrap):
    write_task(tmp_path / "a", other={"solution/solve.sh": "echo 42 > answer.txt\r\n"})
    write_task(tmp_path / "b", other={"solution/solve.sh": "echo 41 > answer.txt"})
    write_task(tmp_path / "c", checker="raise ValueError")
    write_task(tmp_path / "d", other={"reward/reward.sh": "\ufeffecho log\r\necho 0.25\r\n"})
    write_task(tmp_path / "e", other={"data_entry.json": "{"})
    (tmp_path / ".DS_Store").touch()
    status, tasks = check(capsys, tmp_path)
    assert status == 2
    assert [(task["id"], task["status"], task["reward"], task["solution_reward"]) for task in tasks] == [
        ("a", "ok", 0, 1),
        ("b", "solution_failed", 0, 0),
        ("c", "grader_crashed", 0, None),
        ("d", "ok", 0.25, None),
        ("e", "invalid", None, None),
    ]


def test_the_score_formula_is_a_setting(tmp_path, capsys, bubblewrap):
    write_task(tmp_path / "a", checker="""print('{"reward": 0.0, "exists": true}')""")
    rewards = [check(capsys, tmp_path, *flag)[1][0]["reward"] for flag in ([], ["--config.tasks.score_formula=bench"])]
    assert rewards == [0.5, 0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")])
def test_jsonl_tasks_load_however_they_were_saved(tmp_path, capsys, bubblewrap, encoding, newline):
    path = tmp_path / "my tâches.jsonl"
    path.write_bytes((2 * (json.dumps(ROW, ensure_ascii=False) + newline)).encode(encoding))
    task = load_all(path)["my tâches/named"]
    assert (task.prompt, [file.path for file in task.files]) == ("Écris 42.", ["input/a.txt"])
    status, tasks = check(capsys, f"clawgym:{path}")
    assert (status, [(task["reward"], task["solution_reward"]) for task in tasks]) == (0, [(0, 1), (0, 1)])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": 5}, "line 2: prompt"),
        ({"prompt": "x"}, "line 2: the task has no hook_code"),
        (ROW | {"input_files": [{"file_path": "../../x", "content": ""}]}, "line 2.*outside the workspace"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(row)}")
    with pytest.raises(UserError, match=message):
        load_all(tmp_path / "t.jsonl")


def test_splits_keep_equal_ids_apart_and_are_never_merged_unasked(tmp_path):
    for split in ("train", "eval"):
        write_task(tmp_path / split / "task_0")
    assert list(load_all(f"{tmp_path}/train,{tmp_path}/eval")) == ["train/task_0", "eval/task_0"]
    with pytest.raises(UserError, match="holds splits"):
        load_all(tmp_path)


def test_a_link_in_a_task_cannot_pull_in_a_file_of_the_host(tmp_path):
    (write_task(tmp_path / "a", inputs={"x": ""}) / "input_files" / "link").symlink_to(__file__)
    with pytest.raises(UserError, match="symbolic link"):
        load_all(tmp_path)


def test_an_edited_checker_command_changes_the_fingerprint(tmp_path):
    def fingerprint(command):
        (tmp_path / "t.jsonl").write_text(json.dumps(ROW | {"hook_code": command}))
        return Catalog(str(tmp_path / "t.jsonl"), TaskSettings()).fingerprint()

    assert fingerprint("echo 1") == fingerprint("echo 1") != fingerprint("echo 0")


@pytest.mark.full
def test_all_real_tasks_load_and_score_as_under_clawgyms_own_script(clawgym, capsys, bubblewrap):
    """The table has 300 training tasks, untouched, graded by their reward.sh offline on Python 3.11 with PyYAML."""
    status, tasks = check(capsys, f"{clawgym}/clawgym_train,{clawgym}/clawgym_eval")
    assert (status, len(tasks)) == (0, 2200)
    rows = Path(__file__).with_name("do_nothing_scores.tsv").read_text().splitlines()[1:]
    expected = {task_id: float(score) for task_id, score in map(str.split, rows)}
    found = {task["id"]: task["reward"] for task in tasks[:2000] if task["id"] in expected}
    assert found == pytest.approx(expected, abs=1e-6)
