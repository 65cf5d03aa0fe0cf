import pytest

from hs_jax.acting.tasks.scores import bench_score, last_line_score, wrapper_score


def score(scored):
    return scored and scored[0]


@pytest.mark.parametrize(
    ("stdout", "wrapper", "bench"),
    [
        ('{"a": 1.0, "b": 0.0}', 0.5, 0.5),
        ('{"reward": 0.0, "exists": true, "valid": true, "right": false}', 0.5, 0.0),
        ("0.25\n", 0.25, 0.25),
        ("7", 7, 7),
        ("[1]", 0, None),
        ('{"a": NaN}', 0, 0),
        ('log line\n{"a": 1}', None, 1),
        ('{"a": 1, "note": "fine"}', None, 1),
        ("", None, None),
        ('File "check.py", line 12', None, None),
    ],
)
def test_the_two_formulas(stdout, wrapper, bench):
    assert (score(wrapper_score(stdout)), score(bench_score(stdout, ""))) == (wrapper, bench)


def test_a_tasks_own_script_is_read_by_its_last_line():
    assert [score(last_line_score(text)) for text in ("log\n0.5\n\n", "0.5\nlog", "inf")] == [0.5, None, 0]
