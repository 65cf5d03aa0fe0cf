"""A study with a start, run an arm at a time in separate folders, and put together from its result files."""

import json
import shutil

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.jobs.study.plan import plan_runs
from hs_jax.jobs.study.protocol import load_study
from hs_jax.workdir.reader import StoredRun
from tests.support.runs import metrics, using_devices
from tests.support.workdirs import episode, write_config, write_results

STUDY = """
import hs_jax

def get_config():
    short = {"train.steps": 1, "train.tasks_per_step": 2, "rollout.group_size": 3, "engine.max_batch": 4}
    return hs_jax.load_config("quickstart", short | {"eval.limit": 2, "harnesses.heldout": "S0T2O1C1W2"})

def get_study():
    return {
        "seeds": [0],
        "start": {
            "teacher": "hs_jax.nano.teacher:Teacher",
            "demonstrations": {"eval.limit": 4},
            "overrides": {"harnesses.train": "cover3", "tools.builtin": "execute_bash,file_editor", "train.steps": 2},
        },
        "evaluations": {"base": {"harnesses.heldout": "base", "eval.limit": 3}},
        "arms": {
            "none": {"command": "eval"},
            "rl": {"against": "none"},
            "own": {"command": "sft", "demonstrations": {"eval.limit": 1}, "against": "none,rl", "evaluations": []},
        },
    }
"""


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(STUDY)


def study(root, *words):
    with using_devices(1):
        return main(["study", "--config=mine.py", f"--workdir={root}", *words])


def read(path):
    return json.loads(path.read_text())


def copy_results(source, target):
    for file in source.glob("*/seed_*/result.json"):
        (target / file.relative_to(source)).parent.mkdir(parents=True)
        shutil.copy(file, target / file.relative_to(source))


@pytest.mark.ci
def test_arms_from_one_start_merge_into_the_same_figures(tmp_path, bubblewrap, capsys):
    here, there, merged = (tmp_path / name for name in ("here", "there", "merged"))
    assert study(here, "--arms=none,rl") == 0
    assert [one.reward for one in hs_jax.read_episodes(here / "start/demonstrations")] == [1] * 12
    assert StoredRun(here / "rl/seed_0/train").read_record().parent.step == len(metrics(here / "start/train")) == 2
    assert {one.harness for one in hs_jax.read_episodes(here / "rl/seed_0/eval_base")} == {"S0T0O0C0W0"}
    alone, notes = (read(here / "study.json")[key] for key in ("arms", "notes"))

    shutil.copytree(here / "start", there / "start")
    assert study(there, "--arms=own") == 0
    for source in (here, there):
        copy_results(source, merged)
    capsys.readouterr()
    assert study(merged) == 0
    assert "Run 1" not in capsys.readouterr().err and not (merged / "start").exists()
    summary = read(merged / "study.json")
    own = summary["arms"].pop("own")
    assert (summary["arms"], summary["notes"]) == (alone, notes)
    assert (alone["rl"]["episodes"], own["episodes"], list(own["evaluations"])) == (6, 18, ["held out"])
    assert list(own["evaluations"]["held out"]["differences"]) == ["none", "rl"]

    def refusal(root, *words):
        assert study(root, *words) == 2
        return capsys.readouterr().err

    shutil.rmtree(there / "own/seed_0/demonstrations")
    assert "demonstrations that are gone" in refusal(there, "--arms=own")
    shutil.rmtree(there / "start")
    assert study(there, "--arms=none") == 0
    assert "The start was trained 2 times" in capsys.readouterr().out
    (there / "own/seed_0/result.json").unlink()
    assert "did not begin with the start" in refusal(there, "--arms=own")

    (tmp_path / "mine.py").write_text(STUDY.replace('"teacher": "hs_jax.nano.teacher:Teacher",', ""))
    for root in (here, merged):
        assert "teacher was 'hs_jax.nano.teacher:Teacher' and is now ''" in refusal(root)
    (tmp_path / "mine.py").write_text(STUDY.replace('"rl": {', '"rl": {"command": "eval", '))
    assert "it has train, which this run has not" in refusal(merged, "--arms=none")
    (tmp_path / "mine.py").write_text(STUDY.replace('"train.steps": 2', '"train.steps": 3'))
    shutil.rmtree(here / "start")
    for root in (here, merged):
        assert "train.steps was 2 and is now 3, in start/train" in refusal(root)


def test_tasks_that_both_train_and_score_are_named_before_the_first_run(tmp_path, bubblewrap, monkeypatch, capsys):
    monkeypatch.setattr("hs_jax.jobs.study.run.run_stage", lambda stage: None)
    both = [f"--config.{key}=builtin:train:size=8" for key in ("tasks.train", "eval.tasks")]
    assert main(["study", "--config=nano_study", "--arms=single", "--seeds=0", "--workdir=root", *both]) == 1
    assert "8 of the 8 evaluation tasks are also trained on" in capsys.readouterr().err


def test_the_command_line_reaches_the_start_only_where_that_has_no_value_of_its_own():
    overrides = {"train.steps": 7, "model.path": "other", "eval.limit": 1}
    (run,) = plan_runs("mine.py", load_study("mine.py"), ["rl"], [5], overrides, "root")
    recorded, start, trained = (stage.settings for stage in (*run.start.stages, run.training))
    assert (recorded.eval.tasks, recorded.harnesses.heldout, recorded.eval.limit) == (start.tasks.train, "cover3", 4)
    assert (start.train.steps, start.model.path, start.seed) == (2, "other", 0)
    assert (trained.train.steps, trained.model.path, trained.seed) == (7, "root/start/train", 5)
    assert [stage.settings.eval.limit for stage in run.evaluations] == [1, 3]


@pytest.fixture
def result(tmp_path):
    """The file of a study of one untrained arm, alone in its folder."""
    source = "get_config = lambda: hs_jax.load_config('base', {'model.path': 'nano', 'eval.tasks': 'builtin:test'})"
    (tmp_path / "mine.py").write_text(
        f"import hs_jax\n{source}\nget_study = lambda: {{'arms': {{'a': {{'command': 'eval'}}}}}}"
    )
    keys = {"eval.tasks": "builtin:test", "harnesses.wording": "terse"}
    write_results(write_config(tmp_path / "ran/a/seed_0/eval", "eval", keys), [episode("s/t", "S0T0O0C0W0", 0.25)])
    assert study("ran", "--redraw") == 0
    copy_results(tmp_path / "ran", tmp_path / "merged")
    return tmp_path / "merged/a/seed_0/result.json"


def test_a_result_file_stands_for_its_run_and_what_is_missing_is_named(tmp_path, result, capsys):
    assert study("merged", "--redraw") == 0
    warnings = capsys.readouterr().err
    assert "Not finished: a, seed 1; a, seed 2." in warnings and "is not used" not in warnings
    for name in ("study.json", "study.md", "study.svg"):
        assert (tmp_path / "merged" / name).read_text() == (tmp_path / "ran" / name).read_text()
    assert str(tmp_path) not in result.read_text()
    assert study("merged", "--redraw", "--config.rollout.temperature=0.5") == 2
    assert "rollout.temperature was 1.0 and is now 0.5, in eval" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "Upgrade it"),
        ('"seed": 0', '"seed": 2', "Move it to merged/a/seed_2"),
        ('"s/t": 0.25', '"s/t": NaN', "no valid study run record"),
        ('"held out"', '"other"', "no valid study run record"),
        ('"eval": {', '"other": {', "it has no eval"),
        ('"protocol": {', '"protocol": {"eval_x": {}, ', "eval_x has no command"),
        ('"protocol": {', '"protocol": {"eval_x": {"command": "eval"}, ', "it has no evaluation 'x'"),
        ("{", "", "result.json"),
    ],
)
def test_a_wrong_result_file_is_named(result, capsys, old, new, message):
    result.write_text(result.read_text().replace(old, new))
    assert study("merged", "--redraw") == 2
    assert message in capsys.readouterr().err


def test_a_file_follows_its_workdirs_and_one_of_a_further_seed_is_counted(tmp_path, result, capsys):
    shutil.rmtree(scored := tmp_path / "ran/a/seed_0/eval")
    keys = {"eval.tasks": "builtin:test", "harnesses.wording": "terse"}
    write_config(scored, "eval", keys)
    assert study("ran", "--redraw") == 2  # The file of the earlier try does not stand for this one.
    assert "ran/a/seed_0/result.json is not used" in capsys.readouterr().err
    write_results(scored, [episode("s/t", "S0T0O0C0W0", 0.5)])
    assert study("ran", "--redraw") == 0
    assert read(tmp_path / "ran/a/seed_0/result.json")["evaluations"]["held out"]["tasks"] == {"s/t": 0.5}

    for folder in ("a/seed_7", "b/seed_7"):
        (tmp_path / "merged" / folder).mkdir(parents=True)
        (tmp_path / "merged" / folder / result.name).write_text(result.read_text().replace('"seed": 0', '"seed": 7'))
    assert study("merged", "--redraw") == 0
    assert list(read(tmp_path / "merged/study.json")["arms"]["a"]["seeds"]) == ["0", "7"]
    assert "merged/b/seed_7 is left out" in capsys.readouterr().err
