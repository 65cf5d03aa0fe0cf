"""Which syntax of tool calls a job uses, above all on a workdir of a release that knew only the Hermes form."""

import json
import shutil
from pathlib import Path

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.jobs.evaluation.run import plan_evaluation
from hs_jax.jobs.setup.inputs import forget_inputs
from hs_jax.jobs.setup.models import locate_model, with_tool_syntax
from hs_jax.jobs.training.prepare import plan_sft
from hs_jax.workdir.layout import TOOL_SYNTAX, RunRecord
from hs_jax.workdir.writer import Workdir
from tests.support.models import real_template
from tests.support.runs import using_devices
from tests.support.scripted import settings_with

RELEASE = Path(__file__).parents[2] / "release"


@pytest.fixture(autouse=True)
def with_an_xml_template(tmp_path, monkeypatch):
    """Copies of what the first release stored, as if its model had been Qwen3-Coder."""
    monkeypatch.chdir(tmp_path)
    for name in ("model", "sft_run"):
        shutil.copytree(RELEASE / "stored_v1" / name, name)
    for folder in ("model", "sft_run/model"):
        Path(folder, "chat_template.jinja").write_text(real_template("qwen3_coder"))
    Path("chats.jsonl").write_text(
        json.dumps({"messages": [{"role": r, "content": "Hi"} for r in ("user", "assistant")]})
    )
    forget_inputs()


def sft_plan(workdir, **model):
    overrides = {"model.path": "model", "sft.data": "chats.jsonl"} | {f"model.{k}": v for k, v in model.items()}
    return plan_sft(settings_with(overrides), Workdir(workdir))


def begin(workdir, record):
    Path(workdir).mkdir()
    Workdir(workdir).write_record(record)
    Path(workdir, "metrics.jsonl").write_text('{"format_version": 1, "step": 1}\n')


def test_a_new_run_takes_the_models_own_and_a_resume_what_the_run_had():
    assert sft_plan("new", tool_syntax="hermes").record.fingerprints[TOOL_SYNTAX] == "hermes"
    begin("new", record := sft_plan("new").record)
    assert record.fingerprints[TOOL_SYNTAX] == sft_plan("new").template.dialect.syntax.name == "xml"
    with pytest.raises(UserError, match="tool_syntax was 'auto' and is now 'hermes'"):
        Workdir("new").check_same_run(sft_plan("new", tool_syntax="hermes").record)

    del record.fingerprints[TOOL_SYNTAX], record.config["model"]["tool_syntax"]
    begin("old", record)
    for _ in range(2):  # The first resume writes the record anew.
        plan = sft_plan("old")
        assert not plan.template.dialect.has_native_tools
        Workdir("old").check_same_run(plan.record)
        Workdir("old").write_record(plan.record)


def test_a_model_that_learnt_the_fallback_keeps_it_unless_told_otherwise():
    for chosen, used in (("auto", "hermes"), ("own", "xml")):
        assert sft_plan("branch", path="sft_run", tool_syntax=chosen).template.dialect.syntax.name == used
        settings = settings_with({"model.path": "sft_run", TOOL_SYNTAX: chosen}).model
        assert with_tool_syntax(locate_model(settings), settings).template(settings).dialect.syntax.name == used


def test_a_preview_shows_the_notice_that_the_model_would_get(capsys):
    for model, asks_for_json in (("model", False), ("sft_run", True)):
        assert main(["harness", "show", "base", f"--config.model.path={model}"]) == 0
        assert ("valid JSON" in capsys.readouterr().out) == asks_for_json


@pytest.mark.ci
def test_an_old_evaluation_and_an_old_export_keep_the_fallback(bubblewrap):
    settings = settings_with({"model.path": "model", "eval.tasks": "builtin:test:copy:size=1"})
    begin("old", RunRecord.of("eval", settings, {}))
    for workdir, used in (("old", "hermes"), ("new", "xml")):
        assert plan_evaluation(settings, Workdir(workdir))[2].arena.environment.template.dialect.syntax.name == used
    hs_jax.export("sft_run", "out")
    assert "You can use these tools." in Path("out/chat_template.jinja").read_text()


@pytest.mark.ci
def test_an_old_study_gains_a_seed_in_the_fallback(bubblewrap):
    shutil.copytree(RELEASE / "stored_v1_unfinished", ".", dirs_exist_ok=True)
    notes = json.loads(Path("study/study.json").read_text())["notes"]
    for _ in range(2):
        with using_devices(1):
            assert main(["study", "--config=study.py", "--workdir=study", "--seeds=0,1,2"]) == 0
        assert json.loads(Path("study/study.json").read_text())["notes"] == notes
    stages = Path("study").glob("*/seed_2/*/config.json")
    assert [Workdir(file.parent).read_record().fingerprints[TOOL_SYNTAX] for file in stages] == ["hermes"] * 3
