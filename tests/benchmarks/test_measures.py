"""What the accelerator's stages measure with: the kernels' check, tuning, FlexAttention, and the reading of a trace."""

import ast
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hs_jax.learning.kernels.blocked_attention import blocked_attention
from hs_jax.learning.model.grouped_matmul import tiled_matmul

pytestmark = pytest.mark.ci


def one_key_too_many(q, k, v, ends):
    return blocked_attention(q, k, v, ends + 1)


def wrong_backward(q, k, v, ends):
    return blocked_attention(q, 2 * k - jax.lax.stop_gradient(k), v, ends)


def not_a_number(q, k, v, ends):
    return q.at[-1].set(jnp.nan)


@pytest.mark.parametrize("fused", [blocked_attention, one_key_too_many, wrong_backward, not_a_number])
def test_only_a_right_attention_kernel_passes(fused):
    from kernel_errors import attention_errors

    figures = attention_errors(fused, "bfloat16", 256, 4, 2, 16)
    assert ("failed" not in figures) == (fused is blocked_attention)
    assert 0 < figures["portable_to_dense"] < 0.02


def test_a_grouped_matmul_must_give_zeros_after_its_last_group():
    from kernel_errors import matmul_errors

    def runs_on(x, matrices, sizes):
        return tiled_matmul(x, matrices, sizes.at[-1].add(len(x) - sizes.sum()))

    assert "failed" not in matmul_errors(tiled_matmul, "float32", 64, 4, 8, 16)
    assert "failed" in matmul_errors(runs_on, "float32", 64, 4, 8, 16)


def test_the_checked_rows_are_forests_in_depth_first_order():
    from kernel_errors import forests

    for ends in forests(1024):
        assert all(token < end == ends[token:end].max() for token, end in enumerate(ends))
    assert len(set(ends[:768])) > 20


def test_tuning_chooses_the_fastest_tile_of_those_that_fit_and_are_right(monkeypatch, capsys):
    import tune
    from peers.cases import run_cases

    job, traced = tune.matmul_job(64, 4, 8, 16), []
    present, (wrong, too_large, best, slow) = job.tiles.product, [(16, 16, 16, 4, stages) for stages in range(1, 5)]
    seconds = {wrong: 1, too_large: 1, best: 2, present: 3, slow: 4}

    def kernel(x, matrices, sizes, *, tiles, interpret):
        traced.append(tiles.product)
        if tiles.product == too_large:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded")
        return tiled_matmul(x, matrices, sizes) * (2 if tiles.product == wrong else 1)

    monkeypatch.setattr(tune.timeit, "repeat", lambda *_, **__: [seconds[traced[-1]] if traced else 9])
    monkeypatch.setitem(tune.CANDIDATES, "product", (slice(0, 2), [wrong, too_large, best, slow]))
    monkeypatch.setitem(tune.CANDIDATES, "weight_gradient", (slice(2, 3), []))
    with pytest.raises(SystemExit) as ended:
        run_cases(tune.tune(job._replace(fused=kernel), rehearse=False))
    *rows, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert ended.value.code
    assert [tuple(row["tile"]) for row in rows if "failed" in row] == [wrong]
    assert [tuple(row["tile"]) for row in rows if "skipped" in row] == [too_large]
    assert ast.literal_eval("{" + last["line"] + "}") == {("any", "bfloat16"): (best, job.tiles.weight_gradient)}


@pytest.mark.ci
def test_flex_attention_computes_the_same_tree(monkeypatch):
    """Uncompiled. PyTorch refuses a backward pass on a CPU for want of a compiled one."""
    import kernel_errors
    from peers.flex import prepare

    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    arrays = kernel_errors.random_arrays([(256, heads, 16) for heads in (4, 2, 2, 4)], "bfloat16")
    *_, ends = kernel_errors.forests(256)
    found = [x.float().numpy() for x in prepare([np.asarray(x, np.float32) for x in arrays], ends, "cpu")()]
    assert kernel_errors.worst_error(found, kernel_errors.forward_and_backward(blocked_attention, arrays, ends)) < 0.02


def test_a_case_that_fails_is_shown_and_stops_no_other(capsys):
    from peers.cases import Case, UnavailableError, run_cases

    def absent():
        raise UnavailableError("Not here.")

    with pytest.raises(SystemExit) as ended:
        run_cases([Case({"n": 1}, lambda: 1 / 0), Case({"n": 2}, absent), Case({"n": 3}, lambda: {"seconds": 1})])
    assert ended.value.code
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"n": 1, "failed": "ZeroDivisionError: division by zero"},
        {"n": 2, "skipped": "Not here."},
        {"n": 3, "seconds": 1},
    ]


def test_a_gpus_trace_is_read_from_its_streams():
    """Made up, with the names that XLA's collector gives its planes and lines."""
    from peers.profiling import device_spans, summarise

    def line(name, *events):
        spans = (
            f"events {{ metadata_id: {n} offset_ps: {a}000000000000 duration_ps: {b}000000000000 }}"
            for n, a, b in events
        )
        return f'lines {{ name: "{name}" {" ".join(spans)} }}'

    names = " ".join(
        f'event_metadata {{ key: {n} value {{ id: {n} name: "{s}" }} }}' for n, s in [(1, "gemm"), (2, "copy")]
    )
    lines = (
        line("Stream #7(Compute)", (1, 1, 2), (1, 6, 1))
        + line("Stream #9(MemcpyD2H)", (2, 2, 2))
        + line("XLA Ops", (1, 1, 6))
    )
    host = f'planes {{ name: "/host:CPU" {line("python", (1, 1, 9))} {names} }}'
    profile = jax.profiler.ProfileData.from_text_proto(f'planes {{ name: "/device:GPU:0" {lines} {names} }} {host}')
    assert summarise(list(device_spans(profile, "gpu")), 10) == {
        "seconds": 10,
        "busy": 0.4,
        "calls": 3,
        "operations": [{"name": "gemm", "share": 0.6, "calls": 2}, {"name": "copy", "share": 0.4, "calls": 1}],
    }
    with pytest.raises(RuntimeError, match="none of the device's operations"):
        summarise(list(device_spans(profile, "tpu")), 10)
