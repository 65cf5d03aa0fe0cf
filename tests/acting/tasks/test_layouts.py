"""All of a task reaches its workspace, however its folders are spelt and nested. What does not is named."""

import json
import os

import pytest

from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.core.errors import UserError
from hs_jax.core.settings import TaskSettings
from tests.support import suites
from tests.support.scripted import observations
from tests.support.suites import Moves, attempt, shell, write_files
from tests.support.tasks import answer_checker, write_task

CHECKER = {"file_path": "reward/test.py", "content": answer_checker("42")}


def write_rows(folder, *files):
    return write_files(folder, {"t.jsonl": json.dumps({"prompt": "Go.", "input_files": files})}) / "t.jsonl"


def folder_with_empty_folders(root):
    task = write_task(root / "t/a", inputs={"output/.DS_Store": "", ".git/HEAD": "ref: refs/heads/main"})
    (task / "input_files/.git/refs/heads").mkdir(parents=True)
    return root / "t"


def rows_with_empty_folders(root):
    return write_rows(root, CHECKER, {"file_path": "output/", "content": ""})


def pinchbench_with_empty_folders(root):
    task = suites.write_pinchbench(root) / "tasks/task_code.md"
    task.write_text(task.read_text().replace("sub/inline.txt, content: Inline.", "output/, content: ''"))
    return root


def jobbench_with_empty_folders(root):
    return suites.write_jobbench(root, [{"rubric": "Good", "weight": 1}], {"output/.DS_Store": ""})


def respelt_folder(root, inputs="inputs", reward="reward"):
    task = write_task(root / "t/a", other={f"{inputs}/a.txt": "42"})
    (task / "reward").rename(task / reward)
    return root / "t"


def folder_with_a_respelt_key(root):
    return write_task(root / "t/a", inputs={"Reward/key.sh": "true\r\n", "a.txt": "42"}).parent


def rows_with_a_respelt_key(root):
    files = {"Reward/key.sh": "true\r\n", "a.txt": "42"}
    return write_rows(root, CHECKER, *({"file_path": path, "content": text} for path, text in files.items()))


def rows_with_a_respelt_checker(root):
    return write_rows(root, CHECKER | {"file_path": "./REWARD/Test.py"}, {"file_path": "a.txt", "content": "42"})


def nested_tasks(root):
    for name in ("a", "b/b", "more/hard/c", "z"):
        write_task(root / "t" / name)
    (root / "t/more/back").symlink_to("..")
    return root / "t"


@pytest.mark.parametrize(
    ("write", "empty"),
    [
        (folder_with_empty_folders, ["./.git/refs/heads", "./output"]),
        (rows_with_empty_folders, ["./output"]),
        (lambda root: write_rows(root, CHECKER, {"file_path": "a/b/"}), ["./a/b"]),
        (pinchbench_with_empty_folders, ["./output"]),
        (jobbench_with_empty_folders, ["./task_folder/output"]),
    ],
)
async def test_empty_folders_reach_the_workspace(tmp_path, bubblewrap, write, empty):
    episode = await attempt(write(tmp_path), Moves(shell("find . -type d -empty -writable | sort"), "Done."))
    assert observations(episode)[0].split() == empty


@pytest.mark.parametrize(
    "write",
    [
        respelt_folder,
        lambda root: respelt_folder(root, "Input_Files", "Reward"),
        folder_with_a_respelt_key,
        rows_with_a_respelt_key,
        rows_with_a_respelt_checker,
    ],
)
async def test_under_another_spelling_the_agent_sees_the_inputs_and_nothing_else(tmp_path, bubblewrap, write):
    episode = await attempt(write(tmp_path), Moves(shell("ls; cp a.txt answer.txt"), "Done."))
    assert (observations(episode), episode.reward) == (["a.txt"], 1)


def test_tasks_that_lie_deeper_than_their_neighbours_are_found(tmp_path):
    assert list(Catalog(str(nested_tasks(tmp_path)), TaskSettings()).entries) == [
        "t/a",
        "t/z",
        "t/b/b",
        "t/more/hard/c",
    ]


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (folder_with_empty_folders, "t/a/data/x.csv"),
        (folder_with_empty_folders, "t/a/inputs/x.csv"),
        (folder_with_empty_folders, "t/more/b/Data-Entry.json"),
        (jobbench_with_empty_folders, "dataset_easy/accountant/task2/rubric.json"),
        (suites.write_pinchbench, "tasks/task_new.md"),
        (suites.write_claw_eval, "tasks/T002/task.yml"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, capsys, write, path):
    Catalog(spec := str(write(tmp_path)), TaskSettings())
    assert not capsys.readouterr().err
    write_files(tmp_path, {path: ""})
    Catalog(spec, TaskSettings())
    assert f"a part of one: {tmp_path}/{path.rpartition('/')[0]}" in capsys.readouterr().err


def test_what_cannot_be_put_into_a_workspace_is_refused(tmp_path):
    os.mkfifo(folder_with_empty_folders(tmp_path) / "a/input_files/pipe")
    rows = write_rows(tmp_path, CHECKER, {"file_path": "output/", "content": "42"})
    for spec, message in [(tmp_path / "t", "pipe is a pipe"), (rows, "line 1: output/ is a folder")]:
        with pytest.raises(UserError, match=message):
            Catalog(str(spec), TaskSettings()).fingerprint()


@pytest.mark.parametrize(
    ("write", "stored"),
    [
        (folder_with_empty_folders, "309ce6da0513"),
        (rows_with_empty_folders, "9c20b7dce36e"),
        (pinchbench_with_empty_folders, "b03d669b08ff"),
        (jobbench_with_empty_folders, "5580a505dc80"),
        (respelt_folder, "3e1ea0a56147"),
        (folder_with_a_respelt_key, "da509fe2251b"),
        (rows_with_a_respelt_key, "fb3e9c4dc9f3"),
        (nested_tasks, "e52039741ebf"),
    ],
)
def test_the_fingerprint_is_the_one_that_the_first_release_stored(tmp_path, write, stored):
    assert Catalog(str(write(tmp_path)), TaskSettings()).fingerprint()[:12] == stored


def test_what_only_resembles_a_task_or_a_checker_does_not_stop_a_suite(tmp_path, capsys):
    write_task(tmp_path / "t/a", other={"reward/ref/legacy.py": "é".encode("cp1252")})
    write_files(tmp_path / "t", {"shared/Reward/notes.txt": ""})
    (catalog := Catalog(str(tmp_path / "t"), TaskSettings())).fingerprint()
    assert list(catalog.entries) == ["t/a"] and "shared" in capsys.readouterr().err
