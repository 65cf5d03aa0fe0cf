import itertools
import json

import pytest

from hs_jax.acting.tasks.builtin import words
from hs_jax.acting.tasks.builtin.families import FAMILIES
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.core.settings import TaskSettings


def tasks_of(spec):
    catalog = Catalog(str(spec), TaskSettings())
    return [catalog.load(key) for key in catalog.entries]


def idle_and_solved(capsys, spec):
    assert main(["tasks", "check", str(spec), "--json"]) == 0
    return [(task["reward"], task["solution_reward"]) for task in json.loads(capsys.readouterr().out)["tasks"]]


@pytest.mark.parametrize(
    ("spec", "count"),
    [
        pytest.param("builtin:test", 48, marks=pytest.mark.ci),
        pytest.param("builtin:train:size=480", 480, marks=pytest.mark.full),
    ],
)
def test_doing_nothing_earns_0_and_the_solution_1(capsys, bubblewrap, spec, count):
    assert idle_and_solved(capsys, spec) == [(0, 1)] * count


def test_the_splits_share_no_prompt_whatever_the_seed():
    train = {task.prompt for task in tasks_of("builtin:train,builtin:train:seed=1")}
    assert len(train) > 2400
    assert not train & {task.prompt for task in tasks_of("builtin:test:size=1200:seed=2")}


def test_a_task_is_the_same_in_any_selection():
    whole = {task.id: task for task in tasks_of("builtin:test")}
    chosen = tasks_of("builtin:test:hard:copy:sort:size=4")
    assert [task.id for task in chosen] == ["copy-hard-00000", "sort-hard-00000", "copy-hard-00001", "sort-hard-00001"]
    assert all(task == whole[task.id] for task in chosen)
    assert tasks_of("builtin:test:seed=1")[0].files != whole["copy-easy-00000"].files


def test_the_first_tasks_cover_every_family_and_level():
    kinds = {(task.metadata["category"], task.metadata["level"]) for task in tasks_of("builtin:test")[:24]}
    assert kinds == set(itertools.product(FAMILIES, ["easy", "medium", "hard"]))


def test_no_word_is_part_of_another():
    everything = [*words.WORDS, *words.KEYS, *words.STEMS, *words.FOLDERS]
    assert not [pair for pair in itertools.permutations(everything, 2) if pair[0] in pair[1]]


def test_written_tasks_are_the_same_tasks(tmp_path, capsys, bubblewrap):
    def content(tasks):
        return sorted((task.id, task.prompt, sorted((f.path, f.content) for f in task.files)) for task in tasks)

    assert main(["tasks", "write", "builtin:test:size=8", str(tmp_path)]) == 0
    assert main(["tasks", "write", "builtin:test", str(tmp_path)]) == 2
    capsys.readouterr()
    assert content(tasks_of(tmp_path)) == content(tasks_of("builtin:test:size=8"))
    assert idle_and_solved(capsys, tmp_path) == [(0, 1)] * 8


@pytest.mark.parametrize(
    ("spec", "message"), [("builtin:dev", "train or test"), ("builtin:test:size=9999999", "at most")]
)
def test_a_wrong_spec_is_explained(spec, message):
    with pytest.raises(UserError, match=message):
        tasks_of(spec)
