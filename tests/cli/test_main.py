import json

import pytest

from hs_jax.cli.main import main
from tests.support.tasks import write_task


def test_design_prints_a_set_with_its_balance(capsys):
    assert main(["design"]) == 0
    assert "a strength-2 orthogonal array" in capsys.readouterr().out
    assert main(["design", "--harnesses=heldout18", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["harnesses"][0] == "S0T2O1C1W2"


def test_harness_show_prints_every_component(capsys):
    assert main(["harness", "show", "S1T2O2C2W2"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("Larkspur", "fn_7c2e", "<observation>", "summary.md", "Progress check"))


def test_doctor_passes_here_and_names_a_fix_elsewhere(capsys, monkeypatch, bubblewrap):
    assert main(["doctor"]) == 0
    monkeypatch.setenv("PATH", "")
    assert main(["doctor"]) == 1
    assert "apt-get install bubblewrap" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.step=3", "Did you mean train.steps?"),
        ("--config.train.steps=many", "train.steps='many'"),
        ("--config.rollout.temperature=0", "rollout.temperature"),
        ("--config.rollout.top_p=0.75", "biases the policy gradient"),
        ("--config.seed", "needs a value"),
        ("--config=bsae", "Did you mean base?"),
        ("--config=missing.py", "does not exist"),
        ("--config.model.path=", "model.path is not set"),
        ("--config.model.path=./nowhere", "not a folder"),
        ("--config.tasks.train=nowhere", "do not exist"),
        ("--config.harnesses.train=S9", "Unknown harness"),
        ("--config.tools.extra=missing.py:Tool", "missing.py"),
        ("--config.tools.extra=builtins:object", "has no spec"),
        ("--config.harnesses.components=builtins:object", "Calling builtins:object failed"),
        ("--config.tasks.train=~nobody-at-all/x", "do not exist"),
        ("--config.tasks.train=builtin:train:cpy", "Did you mean copy?"),
        ("--config.eval.every=5", "eval.tasks"),
        ("--config.tools.search=nowhere.jsonl", "nowhere.jsonl"),
        ("--config.sandbox.mounts=/nowhere:/x", "sandbox.mounts"),
        ("--config.train.row_tokens=256", "train.row_tokens"),
        ("--config.mesh.data=3", "mesh is data 3"),
    ],
)
def test_a_mistake_exits_2_and_names_its_cause(tiny_model, tmp_path, capsys, bubblewrap, flag, message):
    task = write_task(tmp_path / "task")
    right = [f"--workdir={tmp_path}/run", f"--config.model.path={tiny_model}", f"--config.tasks.train={task}"]
    assert main(["train", *right, flag]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run" / "config.json").exists()


def test_a_harness_is_shown_in_the_wording_that_the_configs_model_gets(capsys):
    def shown(*flags):
        assert main(["harness", "show", "base", *flags]) == 0
        return capsys.readouterr().out

    assert shown("--config=quickstart") == shown("--config.harnesses.wording=terse") != shown()
