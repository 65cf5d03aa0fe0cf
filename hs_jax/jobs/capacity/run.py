"""The way into a plan, and how it is printed."""

from typing import Any

from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.jobs.capacity.advice import suggestions
from hs_jax.jobs.capacity.estimate import memory_parts, micro_batch_flops, parameter_count
from hs_jax.jobs.capacity.hardware import GIB, Hardware, parse_topology
from hs_jax.jobs.capacity.hours import hours_plan
from hs_jax.jobs.capacity.offline import NoCompilerError, compile_offline
from hs_jax.jobs.capacity.servers import server_plan, servers_fit
from hs_jax.jobs.capacity.storage import checkpoint_plan
from hs_jax.jobs.capacity.workload import workload_of
from hs_jax.learning.model.sharding import describe_mesh, rows_per_batch


def plan(settings: Settings, hardware: Hardware) -> dict[str, Any]:
    work = workload_of(settings, hardware)
    parts, mesh, found = memory_parts(work), work.mesh, {}  # The estimate first, since it finds mistakes at once.
    try:
        found = compile_offline(work)
        parts = memory_parts(work, found["working"])
    except NoCompilerError as error:
        warn(f"{error}\nWithout the compiler, this plan is only an estimate.")
    trainer_fits = found.get("compiles", True) and sum(parts.values()) <= hardware.chip.hbm_bytes
    fits = trainer_fits and servers_fit(work)
    flops = micro_batch_flops(work)
    return {
        "fits": fits,
        "bytes_per_chip": sum(parts.values()),
        "hbm_bytes": hardware.chip.hbm_bytes,
        "method": "compiled" if found else "estimate",
        "topology": str(hardware),
        "chips": work.trainer_chips,
        "mesh": dict(mesh.shape),
        "parameters": parameter_count(work.architecture),
        "rows": rows_per_batch(mesh),
        "row_tokens": work.row_tokens,
        "flops_per_micro_batch": flops,
        "seconds_at_peak": flops / (work.trainer_chips * hardware.chip.flops),
        "memory": parts,
        "kernels": found.get("kernels", []),
        "servers": server_plan(work),
        "suggestions": [] if fits else suggestions(work, parts, trainer_fits),
        "host_loops": found.get("host_loops"),
        "host_branches": found.get("host_branches"),
        "hardware": work.allocation.name,
        "total_chips": work.allocation.total,
        "idle_chips": work.allocation.idle,
        "checkpoints": checkpoint_plan(work),
        "chip_hours": hours_plan(work),
    }


def describe(report: dict[str, Any]) -> str:
    platform = parse_topology(report["topology"]).chip.platform.upper()
    compiled = f"the working memory is from the {platform} compiler, and the rest is counted"
    how = compiled if report["method"] == "compiled" else "an ESTIMATE: nothing was compiled"
    lines = [
        f"{report['parameters'] / 1e9:.3g}B parameters on {report['hardware']}: {_describe_chips(report)}",
        f"Mesh: {describe_mesh(report['mesh'])}",
        f"Micro-batch: {report['rows']} rows of {report['row_tokens']:,} tokens, {report['flops_per_micro_batch']:.2e} "
        f"FLOPs, {report['seconds_at_peak']:.2g} s at the chips' peak rate",
        *([f"Pallas kernels: {', '.join(report['kernels'])}"] if report["kernels"] else []),
        f"Memory per chip ({how}):",
        *(f"  {name:10}{size / GIB:7.1f} GiB" for name, size in report["memory"].items()),
        f"  {'total':10}{report['bytes_per_chip'] / GIB:7.1f} GiB of {report['hbm_bytes'] / GIB:.1f}",
    ]
    if servers := report["servers"]:
        lines.append(
            f"SGLang, on its {servers['chips']} chips (an ESTIMATE): each has {servers['weights'] / GIB:.1f} GiB of "
            f"weights and {servers['kv_cache'] / GIB:.1f} GiB of KV cache, for {servers['longest_sequences']} of the "
            f"longest sequences in all{'' if servers['fits'] else '. That is too little room'}."
        )
    if loops := report["host_loops"]:
        lines.append(f"In {loops} loop(s) of the update, a GPU waits for its host at every iteration. That is slow.")
    kept = report["checkpoints"]
    lines.append(
        f"Checkpoints: {_size(kept['bytes'])} each, and {_size(kept['kept_bytes'])} for the {kept['kept']} kept. "
        "Leave room for one more, while it is written."
    )
    lines += _describe_hours(report["chip_hours"], report["total_chips"])
    if report["fits"]:
        return "\n".join([*lines, "It fits."])
    own_servers = ", or servers of your own in sglang.servers" * bool(servers and not servers["fits"])
    advice = report["suggestions"] or [f"a smaller model, shorter rows, or chips with more memory{own_servers}"]
    verdict = "It does NOT fit. Plan again with one of these, whose sizes are estimates:"
    return "\n".join([*lines, verdict, *(f"  {line}" for line in advice)])


def _describe_chips(report: dict[str, Any]) -> str:
    uses = f"{report['total_chips']} chips in all, of which {report['chips']} train"
    if servers := report["servers"]:
        uses += f" and {servers['chips']} sample"
    if idle := report["idle_chips"]:
        uses += f". {idle} are IDLE"
    return uses


def _describe_hours(estimate: dict[str, Any], chips: int) -> list[str]:
    def span(name: str, style: str) -> str:
        return " to ".join(format(value, style) for value in estimate["assumptions"][name])

    return [
        f"Chip-hours (an ESTIMATE, not measured on any hardware): {_rough(estimate['low'])} to "
        f"{_rough(estimate['high'])}, which is {' to '.join(map(_rough, estimate['hours']))} hours on {chips} chips.",
        f"  It assumes {estimate['steps']:,} steps of `hs-jax train` with {estimate['episodes_per_step']} episodes,",
        f"  {span('tokens_per_episode', ',')} tokens per episode, of which "
        f"{span('sampled_tokens_per_episode', ',')} are sampled,",
        f"  {span('tool_seconds_per_episode', 'g')} seconds per episode in tools and grading,",
        f"  {span('utilisation', '.0%')} of the peak FLOPs, and {span('sampling_bandwidth', '.0%')} of the memory's "
        "bandwidth in sampling.",
        "  It leaves out set-up, compiling, evaluation, refilled batches, restarts, and servers of your own.",
    ]


def _rough(number: float) -> str:
    """Two digits, without an exponent for large ones."""
    return f"{float(f'{number:.2g}'):,.10g}"


def _size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
