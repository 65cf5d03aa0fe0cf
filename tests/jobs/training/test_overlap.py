import threading
from collections import Counter

import pytest

import hs_jax
from hs_jax.acting.rollout.pool import LocalPool
from hs_jax.jobs.training.learner import Learner
from tests.support.processes import wait_until
from tests.support.runs import metrics

SCHEDULER = '''
import hs_jax


class Counting:
    """Names the last step that it has heard of in its choice of task."""

    def __init__(self, batches, harnesses, seed):
        self.tasks = sorted({*batches[0], *batches[1]})

    def initial_state(self):
        return 0

    def assign(self, step, state):
        return [hs_jax.Assignment(self.tasks[state], "S0T0O0C0W0")]

    def observe(self, state, feedback):
        assert feedback.step == state + 1
        return feedback.step
'''


def test_the_next_step_is_sampled_during_the_update_and_a_crash_loses_no_assignment(train, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(SCHEDULER)
    changes = {"train.staleness": 1, "train.steps": 5, "rollout.max_turns": 1}
    changes["schedule.plugin"] = f"{tmp_path}/counting.py:Counting"
    sampled, run, update = Counter(), LocalPool.run, Learner.train

    async def counted(pool, spec):
        episode = await run(pool, spec)
        sampled[spec.step] += 1
        return episode

    def update_once_the_next_is_sampled(learner, step, batches):
        wait_until(lambda: sampled[step + 1] == 2)
        assert not sampled[step + 2]
        if step == 3:
            raise MemoryError
        return update(learner, step, batches)

    with monkeypatch.context() as patch:
        patch.setattr(LocalPool, "run", counted)
        patch.setattr(Learner, "train", update_once_the_next_is_sampled)
        with pytest.raises(MemoryError):
            train(tmp_path / "run", changes)
    assert "episodes" not in [thread.name for thread in threading.enumerate()]
    rows = metrics(train(tmp_path / "run", changes))

    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
    assert [(row["staleness_max"], row["logprob_gap_max"] > 1e-3) for row in rows[:3]] == [
        (0, False),
        (1, True),
        (0, False),
    ]
    assert all(row["staleness_max"] <= 1 and row["gradient_norm"] > 0 for row in rows)
    heard = Counter((episode.step, int(episode.task[-1])) for episode in hs_jax.read_episodes(tmp_path / "run"))
    assert heard == {(step, max(step - 2, 0)): 2 for step in range(1, 6)}


def test_an_engine_that_shares_several_devices_with_the_trainer_is_refused(train, tmp_path):
    with pytest.raises(hs_jax.UserError, match="deadlock"):
        train(tmp_path, {"train.staleness": 1, "mesh.tensor": 2}, devices=2)
