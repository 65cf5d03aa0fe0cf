"""Task files as people save them give the tasks that clean ones do, or an error that says where and why."""

import json
import os
from pathlib import Path

import pytest

from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.scores import bench_score
from hs_jax.acting.tasks.suites.officeqa import is_correct
from hs_jax.core.errors import UserError
from hs_jax.core.files.yaml_text import parse_yaml
from hs_jax.core.settings import TaskSettings
from tests.support import suites
from tests.support.suites import write_files
from tests.support.tasks import write_task

STRAYS = [".DS_Store", "._a.txt", "__MACOSX/a/._a.txt", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints/a.txt"]
PARSED = ("*.json", "*.jsonl", "*.yaml", "*.csv", "task_*.md", "grader.py")
HEADER, ROW = "uid,question,answer\n", 'UID1,"How many, in all?","2,602"\n'


def write_clawgym(folder):
    return write_task(folder / "a", inputs={"a.txt": "42"}, other={"solution/solve.sh": "true"}).parent


def write_jobbench(folder):
    return suites.write_jobbench(folder, [{"rubric": "Good", "weight": 1}])


def fingerprint(spec):
    catalog = Catalog(str(spec), TaskSettings())
    return catalog.fingerprint(), catalog.digests


def only_task(spec):
    catalog = Catalog(str(spec), TaskSettings())
    [key] = catalog.entries
    return catalog.load(key)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "write",
    [
        write_clawgym,
        write_jobbench,
        suites.write_clawgym_bench,
        suites.write_pinchbench,
        suites.write_officeqa,
        suites.write_claw_eval,
    ],
)
def test_a_suite_that_went_through_windows_and_a_mac_is_the_same(tmp_path, write, encoding):
    clean, used = write(tmp_path / "clean" / "tasks"), write(tmp_path / "Mes tâches [1]" / "tasks")
    for path in [path for pattern in PARSED for path in used.rglob(pattern)]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    for folder in [used, *filter(Path.is_dir, used.rglob("*"))]:
        copies = [f"._{path.name}" for path in folder.iterdir()]
        write_files(folder, dict.fromkeys([*STRAYS, *copies], b"\0\5\x16\7\xff"))
    assert fingerprint(used) == fingerprint(clean)


def test_scripts_in_a_row_lose_their_carriage_returns(tmp_path):
    script = "true\r\necho 1\r\n"
    row = {"prompt": "Go.", "hook_code": script, "solution": script}
    row["input_files"] = [{"file_path": path, "content": script} for path in ("reward/run.sh", "input.sh")]
    task = only_task(write_files(tmp_path, {"t.jsonl": json.dumps(row)}) / "t.jsonl")
    assert task.grader.command == "true\necho 1"
    assert [file.content for file in (*task.grader_files, *task.solution)] == [b"true\necho 1\n"] * 2
    assert task.files[0].content == script.encode()


def test_a_windows_path_cannot_show_the_checker_to_the_agent(tmp_path):
    row = {"prompt": "Go.", "hook_code": "true", "input_files": [{"file_path": "reward\\test.py", "content": ""}]}
    with pytest.raises(UserError, match=r"line 1: write the path reward\\test\.py with /"):
        fingerprint(write_files(tmp_path, {"t.jsonl": json.dumps(row)}) / "t.jsonl")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("start", ["", "\n\n\n"])
def test_a_checker_that_could_never_run_is_refused(tmp_path, encoding, start):
    with pytest.raises(UserError, match=r"reward/check\.py is not UTF-8"):
        fingerprint(write_task(tmp_path / "a", checker=f"{start}print(len('é'))".encode(encoding)))


def test_a_checker_may_declare_its_encoding(tmp_path):
    checker = "# coding: cp1252\nprint(len('é'))".encode("cp1252")
    assert only_task(write_task(tmp_path / "a", checker=checker)).grader_files[0].content == checker


def test_a_huge_input_is_refused_without_being_read(tmp_path):
    os.truncate(write_clawgym(tmp_path / "claw") / "a/input_files/a.txt", 1 << 36)
    os.truncate(suites.write_pinchbench(tmp_path / "pinch") / "assets/notes.md", 1 << 36)
    for name in ("claw", "pinch"):
        with pytest.raises(UserError, match="holds over 1 GB"):
            fingerprint(tmp_path / name)


def test_a_folder_that_cannot_be_read_is_not_taken_for_empty(tmp_path, monkeypatch):
    def scandir(path, allowed=os.scandir):  # Modes do not stop root.
        if Path(path).name == "input_files":
            raise PermissionError(13, "Permission denied", path)
        return allowed(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(UserError, match=r"Cannot read .*input_files: Permission denied"):
        fingerprint(write_clawgym(tmp_path))


@pytest.mark.parametrize(("name", "message"), [("old, new", "has a comma"), ("x" * 300, "too long|do not exist")])
def test_a_path_that_cannot_be_a_spec_is_named(tmp_path, name, message):
    write_clawgym(tmp_path / "old, new")
    with pytest.raises(UserError, match=message):
        fingerprint(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nuid;question;answer\nUID1;How many, in all?;2,602\n;;\n",
        "\tuid\tquestion\tanswer\n0\tUID1\tHow many, in all?\t2,602\n",
        "Questions, 2026\n\nUID|Question |ANSWER\nUID1|How many, in all?|2,602",
        '"notes, if any", "uid", "question", "answer"\n"", "UID1", "How many, in all?", "2,602"',
        HEADER + ROW + HEADER,
    ],
)
def test_questions_are_the_same_from_any_spreadsheet(tmp_path, text):
    files = {"officeqa_full.csv": text, "officeqa_full (1).csv": f"{HEADER}old,old,old"}
    task = only_task(write_files(suites.write_officeqa(tmp_path), files))
    assert (task.id, task.prompt.split("\n")[2], task.metadata["answer"]) == ("UID1", "How many, in all?", "2,602")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1 has no column uid"),
        ("uid,question,answer,Answer", "line 1 has two columns named answer"),
        (f"\n\n{HEADER}{ROW}{ROW}", "line 5: an earlier row has the uid UID1"),
        (f'{HEADER}1,"Why?,2\n2,How?,3\n', "line 2: not valid CSV"),
        (f"{HEADER}{ROW}2,Why?,", "line 3: answer is empty"),
        ("uid;question;answer\n1;How much?;12,5", "line 2: answer is 12,5. Write it with a decimal point"),
        (f"{HEADER}1,How much?,1.23E+11", "line 2: answer is .* Write all its digits"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=f"officeqa_full.csv, {message}"):
        fingerprint(write_files(suites.write_officeqa(tmp_path), {"officeqa_full.csv": text}))


def chain(item, length):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{item.format(n)}]\n" for n in range(length))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        pytest.param(chain(", ".join(["*a{0}"] * 10), 30), 8, id="aliases"),
        pytest.param(chain("*a{}", 200), 100, id="deep by aliases"),
        pytest.param("a: &a [*a]", 1, id="inside itself"),
        pytest.param("\n" + "- " * 100_000, 2, id="deep"),
    ],
)
def test_yaml_past_the_limits_is_refused(text, line):
    with pytest.raises(UserError, match=f"t.yaml, line {line}: with its aliases written out"):
        parse_yaml(text, Path("t.yaml"))


def test_yaml_may_use_aliases():
    assert parse_yaml("a: &a {b: &b 1}\nc: {<<: *a, d: *b}", Path()) == {"a": {"b": 1}, "c": {"b": 1, "d": 1}}


@pytest.mark.parametrize(("front", "message"), [("b: c: d", "line 4"), ("b: !!bool perhaps", "not valid YAML")])
def test_a_mistake_in_front_matter_is_named_by_the_files_line(tmp_path, front, message):
    files = {"tasks/task_code.md": f"\n---\na: 1\n{front}\n---\n## Prompt\nx"}
    with pytest.raises(UserError, match=rf"task_code\.md.*{message}"):
        fingerprint(write_files(suites.write_pinchbench(tmp_path), files))


def test_graders_that_name_each_other_are_read_once(tmp_path):
    pair = ("T001_mail", "M001_video")
    files = {f"tasks/{own}/grader.py": f"load_peer_grader('{peer}')" for own, peer in (pair, pair[::-1])}
    assert only_task(write_files(suites.write_claw_eval(tmp_path), files)).id == "T001_mail"


def test_long_output_is_scored_in_one_pass():
    """With a pattern that backtracks, neither would end."""
    assert bench_score("0.5\n" + "1" * 1_000_000 + "x", "") == (0.5, {})
    assert is_correct("7", "<FINAL_ANSWER>7</FINAL_ANSWER>" + "<FINAL_ANSWER>" * 500_000)
