from hs_jax import Episode, Grade, Status
from hs_jax.analysis.breakdown import SubScores


def test_a_reply_that_crashes_the_grader_cannot_raise_a_sub_score():
    crash = Grade(0.0, crashed=True)
    grades = [("a/1", Grade(1, {"correct": 1, "of_1": 1})), ("a/2", Grade(1, {"correct": 1})), ("a/3", crash)]
    grades += [("a/4", crash), ("a/5", None), ("b/1", crash)]
    run = {"harness": "base", "step": 1, "rollout": 0, "seed": 0, "status": Status.COMPLETED}
    found = SubScores.of([Episode(task=task, grade=grade, **run) for task, grade in grades])
    assert found == ({"correct": 0.5, "of_1": 1}, {"correct": 4, "of_1": 1})
