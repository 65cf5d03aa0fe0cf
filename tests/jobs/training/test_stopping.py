"""However a run stops, it says what is saved."""

import asyncio
import signal
from unittest import mock

import pytest

from hs_jax.acting.rollout.pool import LocalPool
from hs_jax.jobs.setup.stopping import telling_what_is_saved
from hs_jax.jobs.training.learner import Learner
from hs_jax.jobs.training.trainer import Trainer
from tests.jobs.training.test_faults import QUICK, before, ctrl_c


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def crash():
    raise RuntimeError("Out of memory.")


@pytest.mark.ci
def test_each_kind_of_stop_names_the_step_that_is_saved(train, tmp_path, capsys):
    nothing = "No checkpoint was saved, so the same command starts from the beginning"
    saved = f"is saved in {tmp_path}. The same command goes on from there"

    def at(number):
        return lambda step, *_: step == number

    for phase, error, words in [
        (before(Learner, "start", ctrl_c), KeyboardInterrupt, f"{nothing}."),
        (before(Learner, "train", crash, at(2)), RuntimeError, f"{nothing}, and trains step 1 again."),
        (before(LocalPool, "run", ctrl_c, lambda spec: spec.step == 2), KeyboardInterrupt, f"Step 1 {saved}."),
        (before(Learner, "train", crash, at(4)), RuntimeError, f"Step 1 {saved}, and trains steps 2 to 3 again."),
        (before(Learner, "train", sigterm), SystemExit, f"Step 2 {saved}."),
        (before(Trainer, "evaluate_if_due", sigterm, at(4)), SystemExit, f"Step 4 {saved}."),
    ]:
        with phase, pytest.raises(error):
            train(tmp_path, QUICK | {"train.steps": 6, "checkpoint.every": 4})
        assert capsys.readouterr().err.endswith(f"Stopped. {words}\n")
    train(tmp_path, QUICK | {"train.steps": 5})
    assert "Stopped" not in capsys.readouterr().err


async def waiting_for_sigterm():
    sigterm()
    await asyncio.Event().wait()


@pytest.mark.parametrize("work", [sigterm, lambda: asyncio.run(waiting_for_sigterm())])
def test_sigterm_does_not_end_a_job_in_silence(work, capsys):
    with pytest.raises(SystemExit, match="143"), telling_what_is_saved(lambda: "Two episodes are saved."):
        work()
    assert capsys.readouterr().err == "Stopped. Two episodes are saved.\n"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_in_a_background_job_sigterm_cancels_what_runs_and_does_not_break_into_it():
    cancelled = []

    async def episode():
        try:
            await waiting_for_sigterm()
        except asyncio.CancelledError:
            cancelled.append(True)

    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with pytest.raises(SystemExit, match="143"), telling_what_is_saved(str):
            asyncio.run(episode())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert cancelled


def test_a_lost_disk_does_not_hide_why_the_job_stopped():
    with pytest.raises(RuntimeError, match="memory"), telling_what_is_saved(mock.Mock(side_effect=OSError)):
        crash()
