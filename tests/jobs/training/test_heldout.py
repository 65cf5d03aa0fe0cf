from unittest import mock

import pytest

import hs_jax
from hs_jax.cli.main import main
from hs_jax.jobs.evaluation.evaluator import Evaluator
from tests.support.runs import metrics

HELDOUT = "S0T0O0C1W2"


def sampled(folder):
    return sorted((e.task, e.rollout, [call.tokens.sampled for call in e.calls]) for e in hs_jax.read_episodes(folder))


def test_training_evaluates_the_weights_of_each_due_step_as_hs_jax_eval_would(train, suite, tmp_path, capsys):
    changes = {"eval.tasks": str(suite), "eval.limit": 2, "eval.every": 2, "harnesses.heldout": HELDOUT}
    run = train(tmp_path / "run", changes | {"train.steps": 3, "optimizer.learning_rate": 0.02})
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("before", "after step 3", "change"))
    assert "2 of the 2 evaluation tasks are also trained on" in printed.err
    assert ["eval" in row for row in metrics(run)] == [False, True, True]
    assert sorted(path.name[-1] for path in (run / "eval").iterdir()) == ["0", "2", "3"]

    flags = [f"--model={run}", f"--tasks={suite}", f"--harnesses={HELDOUT}", "--limit=2", f"--workdir={tmp_path}/eval"]
    assert main(["eval", *flags, "--config.model.step=2"]) == 0
    assert sampled(tmp_path / "eval") == sampled(run / "eval" / "step_000002") != sampled(run / "eval" / "step_000003")
    assert main(["eval", *flags]) == 2
    assert "model.step was 2 and is now 3" in capsys.readouterr().err


@pytest.mark.ci
def test_a_stopped_evaluation_loses_no_training_and_is_completed(train, suite, tmp_path, capsys):
    changes = {"eval.tasks": str(suite), "eval.limit": 1, "harnesses.heldout": HELDOUT, "checkpoint.every": 9}
    run_evaluation = Evaluator.run

    def stop_at_the_end(evaluator, engine, folder, step):
        if step:
            raise KeyboardInterrupt
        return run_evaluation(evaluator, engine, folder, step)

    with mock.patch.object(Evaluator, "run", stop_at_the_end), pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", changes)
    trained = metrics(tmp_path / "run")
    run = train(tmp_path / "run", changes | {"eval.limit": 2})
    assert [{key: row[key] for key in trained[0]} for row in metrics(run)] == trained
    assert "eval" in metrics(run)[-1]
    assert "2 task(s)" in capsys.readouterr().out
    versions = [[e.calls[0].tokens.weight_version for e in hs_jax.read_episodes(f)] for f in sorted(run.glob("eval/*"))]
    assert versions == [[0, 0], [2, 2]]
