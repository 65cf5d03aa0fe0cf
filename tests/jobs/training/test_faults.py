"""Whole runs that are stopped, and go on."""

import asyncio
import signal
import threading
from unittest import mock

import pytest

import hs_jax
from hs_jax.acting.rollout.pool import LocalPool
from hs_jax.core.errors import EngineError
from hs_jax.core.files.logs import DiskFullError
from hs_jax.jobs.evaluation.evaluator import Evaluator
from hs_jax.jobs.setup.checkpoints import Checkpoints
from hs_jax.jobs.training.hosts import lockstep
from hs_jax.jobs.training.hosts.termination import Terminated, deferred_sigterm
from hs_jax.jobs.training.learner import Learner
from hs_jax.learning.sampler.runner import Runner
from hs_jax.workdir.results import ResultLog
from hs_jax.workdir.writer import Workdir
from tests.support.disk import small_disk
from tests.support.processes import children
from tests.support.runs import metrics

QUICK = {"rollout.max_turns": 1, "train.tasks_per_step": 1, "checkpoint.every": 99}


def before(owner, name, action, when=lambda *_: True):
    """Does `action` once, before the first call of that method whose arguments meet `when`."""
    method, actions = getattr(owner, name), [action]

    def patched(self, *arguments):
        if actions and when(*arguments):
            actions.pop()()
        return method(self, *arguments)

    return mock.patch.object(owner, name, patched)


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def ctrl_c_inside_an_event_loop():
    """As while Orbax copies the weights to the host."""

    async def copying():
        ctrl_c()
        await asyncio.sleep(0.2)

    asyncio.run(copying())


def progress(run):
    return max(Workdir(run).kept_steps(), default=0), [row["step"] for row in metrics(run)]


@pytest.mark.ci
def test_ctrl_c_in_any_phase_keeps_every_trained_step_and_leaves_nothing_running(train, suite, tmp_path):
    evaluation = {"eval.tasks": str(suite), "eval.limit": 1, "eval.every": 3, "harnesses.heldout": "S0T0O0C1W2"}
    changes, processes = QUICK | evaluation | {"train.steps": 4}, children()
    phases = [
        (0, before(Learner, "start", ctrl_c)),
        (1, before(LocalPool, "run", ctrl_c, lambda spec: spec.step == 2)),
        (2, before(Learner, "train", ctrl_c)),
        (3, before(Evaluator, "run", ctrl_c, lambda pool, folder, step: step == 3)),
        (4, before(Checkpoints, "save", ctrl_c_inside_an_event_loop)),
    ]
    for kept, phase in phases:
        with phase, pytest.raises(KeyboardInterrupt):
            train(tmp_path, changes)
        assert progress(tmp_path) == (kept, list(range(1, kept + 1)))
        assert children() <= processes
        assert not {"engine", "episodes", "sigterm", "save_finalize"} & {t.name for t in threading.enumerate()}
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with mock.patch.object(ResultLog, "add", autospec=True, side_effect=ResultLog.add) as add:
        train(tmp_path, changes)
    assert [call.args[1].step for call in add.call_args_list] == [4]
    assert [("eval" in row, row["gradient_norm"] > 0) for row in metrics(tmp_path)] == [
        (step > 2, True) for step in (1, 2, 3, 4)
    ]


@pytest.mark.ci
def test_a_run_outlives_a_dead_engine_and_a_full_disk(train, tmp_path):
    changes, dead = QUICK | {"train.steps": 3}, mock.patch.object(Runner, "run", side_effect=RuntimeError("Halted."))
    with small_disk(tmp_path / "disk") as disk:
        run = disk.path / "run"
        try:
            with before(Learner, "train", dead.start), pytest.raises(EngineError, match=r"Step 2: 2 of 2 .*Halted"):
                train(run, changes)
        finally:
            dead.stop()
        assert progress(run) == (1, [1])

        for phase in (
            before(LocalPool, "run", disk.fill, lambda spec: spec.step == 3),
            before(Learner, "save", disk.fill),
        ):
            with phase, pytest.raises(hs_jax.UserError, match="No space left on device"):
                train(run, changes)
            assert Workdir(run).kept_steps() == [1]
            with pytest.raises(hs_jax.UserError, match="No space left on device"):
                hs_jax.export(run, disk.path / "model")
            disk.make_room()
            assert list(disk.path.iterdir()) == [run]

        assert progress(train(run, changes)) == (3, [1, 2, 3])
        assert [episode.step for episode in hs_jax.read_episodes(run) if episode.grade] == [1, 1, 2, 2, 3, 3]


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt), deferred_sigterm(lambda: False) as stop:
        stop.defer_ctrl_c()
        signal.raise_signal(signal.SIGINT)
        waited = True
        signal.raise_signal(signal.SIGINT)
        waited = False
    assert waited


def test_a_stop_that_comes_after_the_last_step_is_not_lost():
    with pytest.raises(Terminated), deferred_sigterm(lambda: False):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("error", "kind"), [(DiskFullError, hs_jax.UserError), (EngineError,) * 2, (KeyboardInterrupt,) * 2]
)
def test_followers_end_as_the_leader_did(monkeypatch, error, kind):
    messages = []
    monkeypatch.setattr(lockstep, "_post", messages.append)
    monkeypatch.setattr(lockstep, "_next_message", messages.pop)
    with pytest.raises(error), lockstep.leading():
        raise error("Why.")
    with mock.patch("signal.signal"), pytest.raises(kind, match="Process 0 stopped: Why"):
        lockstep.follow(None)
