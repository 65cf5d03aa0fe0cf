import asyncio
import json
from collections import Counter

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hs_jax.acting.ray.inputs import environment_inputs
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.core.errors import UserError
from hs_jax.core.settings import TaskSettings
from hs_jax.jobs.setup.preflight import prepare_arena
from hs_jax.learning.schedule.pipeline import task_batches
from tests.support.own_code import REWARD, ROW, Script, play, problem
from tests.support.scripted import settings_with

ROWS = [{"problem": 'Say "a,b"\nin <|im_end|> é', "answer": "007"}, {"problem": "When?", "answer": "2020-01-01"}]
USER = {"role": "user", "content": "Hi."}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "r.py").write_text(REWARD)

    def load(spec, grader=f"{tmp_path}/r.py:reward"):
        catalog = Catalog(str(spec), TaskSettings(grader=grader))
        return {key: catalog.load(key) for key in catalog.entries}

    return load


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        writer = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
        writer(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_each_format_gives_the_same_tasks(tmp_path, load, suffix):
    tasks = load(write(tmp_path / f"sums{suffix}", ROWS))
    assert list(tasks) == ["sums/row_00000", "sums/row_00001"]
    assert [(task.prompt, task.metadata, task.workspace) for task in tasks.values()] == [
        (row["problem"], row, "") for row in ROWS
    ]


def test_one_rows_value_never_changes_anothers_type(tmp_path, load):
    answers = [3, 2.5, "x", None, [1]]
    tasks = load(write(tmp_path / "t.jsonl", [{"prompt": "?", "answer": answer} for answer in answers]))
    assert repr([task.metadata["answer"] for task in tasks.values()]) == repr(answers)


@pytest.mark.ci
@pytest.mark.parametrize("saver", ["to_parquet", "to_json"])
def test_the_layouts_of_verl_and_trl_as_datasets_saves_them(tmp_path, load, saver):
    import datasets

    chat = [{"role": "system", "content": "Think."}, USER]
    verl = {"data_source": "gsm8k", "prompt": chat, "reward_model": {"style": "rule", "ground_truth": "72"}}
    layouts = {"verl": verl | {"extra_info": {"answer": "#### 72"}}, "trl": {"prompt": chat, "solution": "72"}}
    for name, row in layouts.items():
        path = tmp_path / name / f"train.{'parquet' if saver == 'to_parquet' else 'json'}"
        getattr(datasets.Dataset.from_list([row]), saver)(path)
        [(key, task)] = load(path).items()
        assert (key, task.prompt, task.history[0].content) == (f"{name}-train/row_00000", "Hi.", "Think.")
        assert task.metadata["answer" if name == "verl" else "solution"] == "72"


def test_a_spreadsheets_export_and_a_named_column(tmp_path, load):
    chat = json.dumps([USER]).replace('"', '""')
    (tmp_path / "t.csv").write_text(f'Frage;Answer\r\nWie viel?;5\r\n"{chat}";6\r\n', encoding="utf-8-sig")
    tasks = load(f"{tmp_path}/t.csv@prompt=Frage").values()
    assert [(task.prompt, task.metadata["answer"]) for task in tasks] == [("Wie viel?", "5"), ("Hi.", "6")]
    with pytest.raises(UserError, match=r"only: frage, answer.*@prompt=COLUMN"):
        load(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("t.jsonl", [ROW, {"text": "?"}], "line 2 has no prompt or question or problem, only: text"),
        ("t.parquet", [ROW, ROW | {"question": " "}], "row 2: question is empty"),
        ("t.jsonl", [{"prompt": [USER, USER | {"role": "assistant"}]}], "must end with a message of the user"),
        ("t.jsonl", [{"prompt": [{"role": "human", "content": "?"}]}], "line 1: prompt: 0.role"),
        ("t.jsonl", [{"question": 5}], "must be text or a list of messages"),
        ("t.csv", [ROW | {"answer": ""}], "line 2: answer is empty"),
    ],
)
def test_a_bad_row_is_named(tmp_path, load, name, rows, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path / name, rows))


def test_a_broken_file_and_a_missing_reward_are_told(tmp_path, load):
    with pytest.raises(UserError, match=r"tasks\.grader=FILE\.py:NAME"):
        load(path := write(tmp_path / "t.parquet", ROWS), grader="")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"Cannot read .*t\.parquet as Parquet"):
        load(path)


def test_a_row_with_an_image_is_skipped_and_not_asked_without_it(tmp_path, load):
    tasks = load(write(tmp_path / "t.parquet", [ROW | {"images": [b"png"]}, ROW | {"images": []}]))
    assert [task.needs for task in tasks.values()] == [("images",), ()]


def test_rows_that_the_release_read_keep_their_workspace_and_fingerprint_and_gain_their_columns(tmp_path):
    rows = {"bare": {"prompt": "Go."}, "with": {"prompt": "Go.", "answer": "5"}}
    paths = [write(tmp_path / folder / "t.jsonl", [row]) for folder, row in rows.items()]
    catalogs = [Catalog(str(path), TaskSettings(grader="reply_hash")) for path in paths]
    assert catalogs[0].fingerprint() == catalogs[1].fingerprint() and catalogs[0].digests == catalogs[1].digests
    task = catalogs[1].load("t/task_00000")
    assert task.workspace and task.metadata["answer"] == "5"


async def test_a_plain_reward_gets_the_columns_of_a_task_with_files(tmp_path, bubblewrap):
    row = {"prompt": "Go.", "answer": "5", "input_files": [{"file_path": "a.txt", "content": "5"}]}
    script = Script(("execute_bash", {"command": "cat a.txt"}), lambda request: request.messages[-1].content)
    assert (await play(problem(tmp_path, rows=[row], sandbox__plugin=""), script)).reward == 1


async def test_a_harness_of_your_own_is_told_the_whole_chat(tmp_path):
    code = """
    import hs_jax
    class Own:
        async def run(self, session):
            await session.chat.complete([hs_jax.Message("user", session.prompt)])
            return "completed"
    """
    row = {"prompt": [{"role": "system", "content": "Think."}, USER], "answer": "5"}
    episode = await play(problem(tmp_path, code, [row]), script := Script("5"), f"{tmp_path}/mine.py:Own")
    assert episode.reward == 1 and script.requests[0].messages[0].content == "Think.\n\nHi."


MIX = "def seven(completion): return 7\ndef ping() -> str: ...\n"


def test_each_set_of_a_mix_has_its_own_grader_tools_and_weight(tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "own.py").write_text(MIX)
    second = f"{write(tmp_path / 'b.csv', ROWS)}@grader={other}/own.py:seven@weight=3@tools={other}/own.py:ping"
    overrides = problem(tmp_path, tasks__train=f"{tmp_path}/rows.jsonl,{second}")
    scripts = Script("5"), Script("5")
    assert [asyncio.run(play(overrides, s, index=index)).reward for index, s in enumerate(scripts)] == [1, 7]
    assert [len(script.requests[0].tools) for script in scripts] == [0, 1]

    def arena(tasks):
        return prepare_arena(settings_with(overrides), None, "tasks.train", tasks, "base")

    made = arena(overrides["tasks.train"])
    assert made.mix == [(["rows/row_00000"], 1), (["b/row_00000", "b/row_00001"], 3)]
    assert {other / "own.py", tmp_path / "b.csv"} <= set(environment_inputs(made.environment))
    reweighted = arena(overrides["tasks.train"].replace("=3", "=2")).fingerprints
    assert {key for key, _ in reweighted.items() - made.fingerprints.items()} == {
        "tasks.train",
        "@weight of b in tasks.train",
    }
    other.rename(tmp_path / "moved")
    assert arena(overrides["tasks.train"].replace("/other/", "/moved/")).fingerprints == made.fingerprints


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("@wieght=2", "Did you mean weight?"),
        ("@weight=0", "above 0"),
        ("@weight=nan", "above 0"),
        ("@weight=1@weight=2", "one value"),
        ("@prompt=text", "no JSONL, CSV or Parquet file"),
    ],
)
def test_a_bad_option_is_named(load, options, message):
    with pytest.raises(UserError, match=message):
        load(f"builtin:test{options}")


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(60, 90), st.floats(0.1, 10)), min_size=1, max_size=4), st.integers(0, 9))
def test_a_mix_draws_each_set_by_its_weight_and_its_tasks_evenly(sets, seed):
    mix = [([f"{index}/{row}" for row in range(size)], weight) for index, (size, weight) in enumerate(sets)]
    batches = task_batches([], 20, seed, mix)
    drawn = Counter(task for step in range(10) for task in batches[step])
    for tasks, weight in mix:
        counts = [drawn[task] for task in tasks]
        assert abs(sum(counts) - 200 * weight / sum(weight for _, weight in mix)) < 4
        assert max(counts) - min(counts) <= 1
