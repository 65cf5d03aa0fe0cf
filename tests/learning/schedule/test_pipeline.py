from collections import Counter
from random import Random

import pytest
from scipy.stats import chisquare

from hs_jax.core.design.sets import SETS
from hs_jax.core.design.space import hamming
from hs_jax.core.settings import ScheduleSettings
from hs_jax.learning.schedule.assignment import nearest_harnesses
from hs_jax.learning.schedule.pipeline import RepeatingScheduler, task_batches

TRAIN = SETS["train18"]
TASKS = [f"task{n}" for n in range(10)]


def steps(numbers, batch=4, seed=0, harnesses=TRAIN, **settings):
    tasks = TASKS if batch < 100 else range(50_000)  # grain shuffles a short list slowly.
    scheduler = RepeatingScheduler(task_batches(tasks, batch, seed), harnesses, ScheduleSettings(**settings), seed)
    return [scheduler.assign(step, None) for step in numbers]


@pytest.mark.parametrize("repeats", [1, 2, 4])
def test_a_task_meets_its_anchors_nearest_neighbours_in_successive_steps(repeats):
    for meetings in zip(*steps(range(repeats + 1, 2 * repeats + 1), batch=30, repeats=repeats), strict=True):
        names = [pair.harness for pair in meetings]
        assert (len({pair.task for pair in meetings}), len(set(names))) == (1, repeats)
        assert [hamming(names[0], name) for name in names] == sorted(hamming(names[0], n) for n in TRAIN)[:repeats]


def test_each_epoch_holds_every_task_once_in_a_new_order():
    order = [pair.task for step in steps(range(1, 11, 2)) for pair in step]
    assert sorted(order[:10]) == sorted(order[10:]) == TASKS
    assert order[:10] != order[10:]


def test_a_step_depends_only_on_the_seed_and_its_number():
    assert steps([6, 3]) == [steps(range(1, 7))[index] for index in (5, 2)]
    assert steps([1], seed=1) != steps([1])


def test_random_ties_make_exposure_uniform_and_first_ties_do_not():
    def seconds(ties):
        return Counter(nearest_harnesses(TRAIN, 2, Random(n), ties == "random")[1] for n in range(9000))

    uniform = seconds("random")
    assert all(410 < uniform[name] < 590 for name in TRAIN)
    assert len(seconds("first")) == 16


@pytest.mark.parametrize("kind", ["nearest", "random", "repeat", "uniform"])
@pytest.mark.parametrize("harnesses", [SETS["cover3"], TRAIN, SETS["all243"][::7]])
def test_anchors_are_uniform_whatever_the_kind_and_the_set(kind, harnesses):
    anchors = Counter(pair.harness for step in steps([1, 3], 1000, harnesses=harnesses, kind=kind) for pair in step)
    assert chisquare([anchors[name] for name in harnesses]).pvalue > 1e-3


def test_the_ablations_differ_only_in_what_a_task_meets_second():
    def seconds(kind):
        first, second = steps([1, 2], batch=900, kind=kind)
        assert [pair.task for pair in first] == [pair.task for pair in second]
        return [(a.harness, b.harness) for a, b in zip(first, second, strict=True)]

    assert all(a == b for a, b in seconds("repeat"))
    offsets = Counter((TRAIN.index(a) - TRAIN.index(b)) % 18 for a, b in seconds("random"))
    assert 0 not in offsets
    assert chisquare([offsets[offset] for offset in range(1, 18)]).pvalue > 1e-3
    assert sum(hamming(*pair) for pair in seconds("nearest")) < 0.8 * sum(hamming(*pair) for pair in seconds("random"))


def test_a_uniform_mix_takes_new_tasks_every_step_and_repeat_repeats_a_single_harness():
    first, second = steps([1, 2], kind="uniform")
    assert not {pair.task for pair in first} & {pair.task for pair in second}
    assert len({tuple(step) for step in steps([1, 2], harnesses=SETS["base"], kind="repeat")}) == 1


def test_a_single_harness_takes_new_tasks_every_step():
    first, second = steps([1, 2], harnesses=SETS["base"])
    assert not set(first) & set(second)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_the_even_schedule_deals_every_harness_its_share(size):
    harnesses, settings = ["pi", "codex", "S0T0O0C0W0"], ScheduleSettings(kind="even")
    even = RepeatingScheduler(task_batches([f"task{n}" for n in range(50)], size, 0), harnesses, settings, 0)
    steps = [even.assign(step, None) for step in range(1, 7)]
    for step in steps:
        counts = [sum(pair.harness == name for pair in step) for name in harnesses]
        assert max(counts) - min(counts) <= 1
    assert set(Counter(pair.harness for step in steps for pair in step).values()) == {2 * size}
    assert all(a.task == b.task and a.harness != b.harness for a, b in zip(steps[0], steps[1], strict=True))
