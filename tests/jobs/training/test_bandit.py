import json

import pytest
import transformers

import hs_jax
from hs_jax.analysis.report.charts import bandit_curves
from hs_jax.analysis.report.runs import read_runs
from hs_jax.core.config import settings_of
from hs_jax.core.design.sets import SETS, parse_set, shipped_agents
from hs_jax.core.design.space import balance_of
from hs_jax.jobs.training.learner import Learner
from hs_jax.learning.schedule.bandit import HarnessBandit
from tests.support.agents import write_tiny_agent
from tests.support.runs import metrics

BANDIT = {"schedule.kind": "bandit", "bandit.warmup_steps": 2, "bandit.sketch_size": 500, "train.steps": 5}
BANDIT |= {"harnesses.train": "S0T0O0C0W0,S1T1O1C1W1", "rollout.max_turns": 1}
KEYS = ("arm_probabilities", "arm_values", "learnability", "transferability", "gradient_norm")


def crash_and_resume(train, workdir, changes, monkeypatch):
    update = Learner.train
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "train", lambda self, step, batches: update(self, step, batches) if step < 4 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(workdir, changes)
    return metrics(train(workdir, changes))


@pytest.mark.full
def test_a_run_resumes_to_the_same_arms_and_signals(train, tmp_path, monkeypatch):
    changes = BANDIT | {"engine.deterministic": True}
    whole = metrics(train(tmp_path / "whole", changes))
    resumed = crash_and_resume(train, tmp_path / "resumed", changes, monkeypatch)
    assert [[row[key] for key in KEYS] for row in resumed] == [[row[key] for key in KEYS] for row in whole]
    assert all(0 < abs(row["transferability"]) < 1 for row in whole[1:])
    assert len({row["arm_probabilities"]["S0T0O0C0W0"] for row in whole[1:]}) == 4


@pytest.mark.ci
def test_it_chooses_between_an_agent_and_a_white_box_while_sampling_runs_ahead(train, tmp_path, monkeypatch, capsys):
    arms = ["S0T0O0C0W0", write_tiny_agent(tmp_path)]
    changes = BANDIT | {"harnesses.train": ",".join(arms), "train.staleness": 1}
    drawn_from, assign = {}, HarnessBandit.assign

    def noting(bandit, step, state):
        assert sum(state["visits"].values()) == max(step - 2, 0)
        chances = bandit.metrics(step, state, state | {"learnability": [0], "transferability": [0]})[
            "arm_probabilities"
        ]
        assert drawn_from.setdefault(step, chances) == chances  # The second time is after the crash.
        return assign(bandit, step, state)

    monkeypatch.setattr(HarnessBandit, "assign", noting)
    rows = crash_and_resume(train, tmp_path / "run", changes, monkeypatch)
    assert {row["step"]: row["arm_probabilities"] for row in rows} == drawn_from
    assert [list(row["harnesses"]) for row in rows[:2]] == [[arm] for arm in arms]
    assert all(row["learnability"] == row["advantage_abs_mean"] and "gradient_sketch" not in row for row in rows)
    steps = sum(arms[0] in row["harnesses"] for row in rows)
    assert f"{arms[0]} {4 * steps} " in " ".join(
        capsys.readouterr().err.split("Episodes under each harness:")[1].split()
    )

    names, curves = bandit_curves(read_runs([str(tmp_path / "run")])[0])
    assert names == arms
    assert [[len(line) for line in curve.lines.values()] for curve in curves] == [
        [5, 5],
        [steps, 5 - steps],
        [steps - 1, 5 - steps],
    ]
    assert "Probability of each arm" in (tmp_path / "run" / "report.html").read_text()


def test_the_configs_are_the_papers():
    bandit, six, two = (settings_of(hs_jax.load_config(n)) for n in ("bandit_six_clis", "mix_six_clis", "mix_two_clis"))
    assert set(parse_set(bandit.harnesses.train)) == {n for n in shipped_agents() if not n.startswith("claude")}
    assert (six.harnesses.train, two.harnesses.train) == (bandit.harnesses.train, "openclaw,codex")
    for one in (bandit, six, two):
        assert one.model.path == "Qwen/Qwen3.5-2B"
        assert (one.loss.algorithm, one.train.steps, one.train.tasks_per_step) == ("dr_grpo", 150, 8)
    arms = parse_set(hs_jax.load_config("quickstart_bandit").harnesses.train)
    assert (set(arms) < set(SETS["train18"]), len(arms), balance_of(arms).strength) == (True, 6, 1)


@pytest.mark.parametrize("kind", ["Qwen3NextConfig", "Gemma3Config"])
def test_a_model_of_another_family_is_refused_before_anything_is_written(train, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps(getattr(transformers, kind)().to_dict()))
    with pytest.raises(hs_jax.UserError, match=r"model_type \w+ is not supported.*--endpoint"):
        train(tmp_path / "run", BANDIT | {"model.path": str(tmp_path)})
    assert not (tmp_path / "run").exists()
