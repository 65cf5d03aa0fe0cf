"""The benchmarks in small. Nothing here is judged by its time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ci

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SIDES = """
def one(setup):
    while True:
        yield 1.0

def two(setup):
    while True:
        yield 2.0

def absent(setup):
    from peers.cases import UnavailableError
    raise UnavailableError("Not installed.")

def crashes(setup):
    import os
    os._exit(1)

def alone(setup):
    (setup.scratch / "device").mkdir()
    try:
        yield from one(setup)
    finally:
        (setup.scratch / "device").rmdir()
"""


@pytest.fixture
def duel_against(tmp_path, monkeypatch):
    (tmp_path / "small_sides.py").write_text(SIDES)
    monkeypatch.syspath_prepend(tmp_path)
    import small_sides
    from peers import duel

    def run(*peers, apart=False, **options):
        sides = {duel.OURS: small_sides.alone} | {name: getattr(small_sides, name) for name in peers}
        setup = duel.Setup(tmp_path, tmp_path, "cpu", "float32", apart=apart)
        return duel.duel(sides, lambda a, b, _: abs(a - b), 0.5, setup, 2, **options)

    return run


@pytest.mark.parametrize("apart", [False, True])
def test_sides_that_disagree_get_no_time(duel_against, apart):
    unchecked = []
    with pytest.raises(Exception, match="two differs from hs_jax by 1"):
        duel_against("one", "two", apart=apart, on_ours=unchecked.append)
    assert ["seconds" in figures for figures in unchecked] == [True] * apart


def test_a_peer_that_is_absent_is_named_with_its_reason(duel_against):
    figures = duel_against("absent", "one")
    assert figures["absent"] == {"skipped": "Not installed."}
    assert figures["one"]["spread"][0] <= figures["one"]["speedup"] <= figures["one"]["spread"][1]


def test_sides_that_run_apart_have_the_device_to_themselves_and_a_crash_loses_only_its_own_figures(duel_against):
    figures = duel_against("crashes", "alone", apart=True)
    assert figures["crashes"]["failed"].startswith("BrokenProcessPool")
    assert figures["alone"]["difference"] == 0 and {"seconds", "peak_gb"} <= figures["hs_jax"].keys()
    assert duel_against("alone")["alone"]["failed"].startswith("FileExistsError")


def test_each_side_is_taken_in_its_own_faster_dtype():
    from peers.duel import at_their_fastest

    def duel(ours, theirs):
        return {"hs_jax": {"seconds": ours, "peak_gb": 1}, "peer": {"seconds": theirs, "peak_gb": 1}}

    found = at_their_fastest({"float32": duel(8, 6), "bfloat16": duel(2, 9)})
    assert found["speedup"] == 3 and [x["dtype"] for x in found["sides"].values()] == ["bfloat16", "float32"]
    lacking = duel(2, 9) | {"peer": {"failed": "It crashed."}}
    assert "It crashed." in at_their_fastest({"float32": duel(8, 6), "bfloat16": lacking})["failed"]


@pytest.mark.parametrize(
    ("name", "peer", "bound", "shrink"),
    [
        pytest.param("update-shared", "pytorch", 1e-4, 16, marks=pytest.mark.ci),
        pytest.param("rollout", "transformers", 1e-4, 8, marks=pytest.mark.full),
        pytest.param("step", "trl", 0.15, 8, marks=pytest.mark.full),
    ],
)
def test_both_sides_compute_the_same_thing(name, peer, bound, shrink, bubblewrap, optimised):
    command = [sys.executable, BENCHMARKS / "run.py", name, "sandbox", f"--shrink={shrink}", "--repeats=1", "--json"]
    figures, sandbox = map(json.loads, subprocess.check_output(command).splitlines())
    assert figures["sides"][peer]["difference"] < bound
    assert figures["sides"]["hs_jax"]["late_compile_seconds"] == 0 < figures["sides"]["hs_jax"]["compile_seconds"]
    assert figures["faster_dtypes"]["sides"].keys() == {"hs_jax", peer}
    assert {"start", "command"} <= sandbox.keys()
