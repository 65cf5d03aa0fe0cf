import functools
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import hs_jax
from hs_jax.core.settings import ModelSettings
from hs_jax.jobs.training.branch import locate_start, seed_of_branch
from hs_jax.jobs.training.learner import Learner
from hs_jax.workdir.layout import Parent
from hs_jax.workdir.reader import StoredRun
from tests.support.compiler import quick_compiler
from tests.support.offline import run_offline
from tests.support.pod import Pod
from tests.support.runs import flags, metrics, trained_weights

EXACT = {"engine.deterministic": True, "harnesses.train": "base", "rollout.max_turns": 1}


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("parent") / "run", {"train.steps": 1})


@pytest.fixture
def parent(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "parent")


def draws(workdir):
    return [(e.task, e.harness, e.seed) for e in hs_jax.read_episodes(workdir)]


def test_only_a_seed_that_an_ancestor_used_is_replaced():
    def seed(*lineage, step=1):
        return seed_of_branch("train", 5, Parent(step, str(step), lineage=lineage))

    assert seed_of_branch("train", 5, None) == seed(("sft", 5)) == seed(("train", 6)) == 5
    assert len({5, seed(("train", 5)), seed(("train", 5), ("sft", 5), ("train", 5))}) == 3
    assert seed(("train", 5)) == seed(("train", 5), step=9)


@pytest.mark.ci
@pytest.mark.parametrize("more", [{}, pytest.param({"lora.rank": 4}, marks=pytest.mark.full)])
def test_a_branch_resumes_without_its_parent_as_if_unbroken(train, parent, suite, tmp_path, monkeypatch, more):
    config = EXACT | more | {"model.path": str(parent), "loss.kl": 0.1}
    evaluated = {"eval.tasks": str(suite), "eval.limit": 1, "harnesses.heldout": "base"}
    whole, start = train(tmp_path / "whole", config | evaluated), Learner.start

    def start_without_the_parent(learner, step):
        shutil.rmtree(parent, ignore_errors=True)
        return start(learner, step)

    monkeypatch.setattr(Learner, "start", start_without_the_parent)
    branch = train(train(tmp_path / "branch", config | {"train.steps": 1}), config | evaluated)

    np.testing.assert_array_equal(trained_weights(branch), trained_weights(whole))
    assert metrics(branch)[1]["kl"] == metrics(whole)[1]["kl"] > 1e-6 > metrics(branch)[0]["kl"]
    first, second = (next(hs_jax.read_episodes(run / "eval/step_000000")).calls for run in (branch, whole))
    assert first == second
    record = StoredRun(branch).read_record()
    assert record.parent.step == 1 and len(record.trained_under) > 1


@pytest.mark.ci
def test_a_branch_draws_its_own_batches_and_keeps_its_start_while_the_parent_trains_on(
    train, parent, tmp_path, monkeypatch
):
    config, branch = {"model.path": str(parent), "train.steps": 1}, tmp_path / "branch"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "save", mock.Mock(side_effect=KeyboardInterrupt))
        train(branch, config)
    assert not {seed for *_, seed in draws(branch)} & {seed for *_, seed in draws(parent)}
    assert [pair[:2] for pair in draws(branch)] != [pair[:2] for pair in draws(parent)]

    start, first_try = trained_weights(parent), draws(branch)
    train(parent, {"checkpoint.keep": 1})
    slow = config | {"optimizer.learning_rate": 1e-9}
    train(branch, slow, command=functools.partial(hs_jax.train, change=True))
    np.testing.assert_allclose(trained_weights(branch), start, atol=1e-6)
    assert draws(branch) == first_try


@pytest.mark.ci
def test_a_branch_of_an_earlier_release_keeps_its_batches_and_then_stands_alone(train, parent, tmp_path):
    config = {"model.path": str(parent)}
    branch = train(tmp_path / "branch", config | {"train.steps": 1})
    record = json.loads((branch / "config.json").read_text())
    old = {key: record[key] for key in ("command", "config", "fingerprints", "trained_under")}
    (branch / "config.json").write_text(json.dumps({"format_version": 1} | old))
    shutil.rmtree(branch / "start")

    train(parent)
    train(branch, config)
    assert draws(branch / "episodes/step_000002.jsonl") == draws(parent / "episodes/step_000002.jsonl")
    shutil.rmtree(parent)
    model, found = locate_start(ModelSettings(str(parent)), StoredRun(branch))
    assert model.step == 1 and seed_of_branch("train", 0, found) == 0


@pytest.mark.full
def test_two_hosts_steer_a_branch_from_its_workdir_alone(parent, suite, tmp_path):
    variables = {"JAX_NUM_CPU_DEVICES": "1", "JAX_COMPILATION_CACHE_DIR": os.environ["JAX_COMPILATION_CACHE_DIR"]}
    config = {"model.path": parent, "sft.data": shutil.copytree(parent / "episodes", tmp_path / "data")}
    config |= {"sft.min_reward": 0, "sft.batch_size": 1, "train.steps": 1, "harnesses.wording": "terse"}
    command = ["sft", f"--workdir={tmp_path}/branch"]
    more = {"train.steps": 2, "optimizer.learning_rate": 1e-4, "eval.tasks": suite, "eval.limit": 1}
    more |= {"harnesses.heldout": "base", "eval.every": 1, "checkpoint.best": "reward", "checkpoint.keep": 1}
    limits = {"rollout.max_turns": 1, "rollout.max_new_tokens": 4, "rollout.max_response_tokens": 512}
    with Pod(tmp_path, variables=variables | quick_compiler(), poll=2) as pod:
        status, output = pod.run(*command, *flags(config | limits))
        assert status == 0, output
        shutil.rmtree(parent)
        status, output = pod.run("run", "--", "hs-jax", *command, "--change", *flags(more))
    assert status == 0 and "The best checkpoint is step 1" in output, output
    assert [row["learning_rate"] for row in metrics(tmp_path / "branch")] == pytest.approx([1e-6, 1e-4])
    assert StoredRun(tmp_path / "branch").kept_steps() == [1, 2]


@pytest.mark.full
def test_a_branch_in_a_bucket(bubblewrap, tmp_path):
    run_offline("tests/workdir/offline_branch.py", tmp_path)
