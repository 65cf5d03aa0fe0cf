"""The benchmarks in small. Nothing here is judged by its time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SIDES = """
def one(setup):
    while True:
        yield 1.0

def two(setup):
    while True:
        yield 2.0

def absent(setup):
    from peers.duel import UnavailableError
    raise UnavailableError("Not installed.")
"""


@pytest.fixture
def duel_against(tmp_path, monkeypatch):
    (tmp_path / "small_sides.py").write_text(SIDES)
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.syspath_prepend(tmp_path)
    import small_sides
    from peers import duel

    def run(*peers):
        sides = {duel.OURS: small_sides.one} | {name: getattr(small_sides, name) for name in peers}
        return duel.duel(sides, lambda a, b, _: abs(a - b), 0.5, duel.Setup(tmp_path, tmp_path, "cpu", "float32"), 2)

    return run


def test_sides_that_disagree_get_no_time(duel_against):
    with pytest.raises(Exception, match="two differs from hs_jax by 1"):
        duel_against("one", "two")


def test_a_peer_that_is_absent_is_named_with_its_reason(duel_against):
    figures = duel_against("absent", "one")
    assert figures["absent"] == {"skipped": "Not installed."}
    assert figures["one"]["spread"][0] <= figures["one"]["speedup"] <= figures["one"]["spread"][1]


@pytest.mark.parametrize(
    ("name", "peer", "bound"),
    [
        pytest.param("update-shared", "pytorch", 1e-4, marks=pytest.mark.ci),
        pytest.param("rollout", "transformers", 1e-4, marks=pytest.mark.full),
        pytest.param("step", "trl", 0.15, marks=pytest.mark.full),
    ],
)
def test_both_sides_compute_the_same_thing(name, peer, bound, bubblewrap, optimised):
    command = [sys.executable, BENCHMARKS / "run.py", name, "sandbox", "--shrink=8", "--repeats=1", "--json"]
    figures, sandbox = map(json.loads, subprocess.check_output(command).splitlines())
    assert figures["sides"][peer]["difference"] < bound
    assert figures["sides"]["hs_jax"]["late_compile_seconds"] == 0 < figures["sides"]["hs_jax"]["compile_seconds"]
    assert {"start", "command"} <= sandbox.keys()
