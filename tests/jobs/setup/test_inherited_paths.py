from dataclasses import replace

from hs_jax.jobs.setup.policy import acting_config_of
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir
from tests.support.scripted import settings_with


def test_a_runs_files_are_found_from_another_folder_that_has_files_of_the_same_names(tmp_path, monkeypatch):
    for folder in ("there", "here"):
        for name in ("r.py", "t.csv", "test", "base"):
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / name).touch()
    stored = {
        "tasks.grader": "<>r.py:reward",
        "eval.tasks": "builtin:test,table:<>t.csv@prompt=test@tools=<>r.py:tool,<>test,owner/name",
        "harnesses.heldout": "base,<>r.py:Harness",
        "tools.extra": "package.module:tool",
    }
    monkeypatch.chdir(tmp_path / "there")
    (workdir := Workdir(tmp_path / "run")).path.mkdir()
    settings = settings_with({key: value.replace("<>", "") for key, value in stored.items()})
    workdir.write_record(replace(RunRecord.of("train", settings, {}, []), directory=str(tmp_path / "there")))
    for folder, start in {"there": "", "here": f"{tmp_path}/there/"}.items():
        monkeypatch.chdir(tmp_path / folder)
        taken = acting_config_of(str(workdir), also=["eval.tasks"])
        assert {key: taken[key] for key in stored} == {key: value.replace("<>", start) for key, value in stored.items()}
