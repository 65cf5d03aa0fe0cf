"""The way into a plan, and how it is printed."""

from typing import Any

from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.jobs.capacity.advice import suggestions
from hs_jax.jobs.capacity.estimate import memory_parts, micro_batch_flops, parameter_count
from hs_jax.jobs.capacity.hardware import GIB, Hardware, parse_topology
from hs_jax.jobs.capacity.offline import NoCompilerError, compile_offline
from hs_jax.jobs.capacity.servers import server_plan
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
    servers = server_plan(work)
    fits = found.get("compiles", True) and sum(parts.values()) <= hardware.chip.hbm_bytes
    advice = [] if fits else suggestions(work, parts)
    if servers and not servers["fits"]:
        fits = False
        advice.append("for the servers: a larger sglang.tensor, or your own on other chips, named in sglang.servers")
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
        "servers": servers,
        "suggestions": advice,
        "host_loops": found.get("host_loops"),
        "host_branches": found.get("host_branches"),
    }


def describe(report: dict[str, Any]) -> str:
    platform = parse_topology(report["topology"]).chip.platform.upper()
    compiled = f"the working memory is from the {platform} compiler, and the rest is counted"
    how = compiled if report["method"] == "compiled" else "an ESTIMATE: nothing was compiled"
    lines = [
        f"{report['parameters'] / 1e9:.3g}B parameters on {report['topology']}: {report['chips']} chips train",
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
            f"SGLang, on {servers['chips']} other chips (an ESTIMATE): each has {servers['weights'] / GIB:.1f} GiB of "
            f"weights and {servers['kv_cache'] / GIB:.1f} GiB of KV cache, for {servers['longest_sequences']} of the "
            f"longest sequences in all{'' if servers['fits'] else '. That is too little room'}."
        )
    if loops := report["host_loops"]:
        lines.append(f"In {loops} loop(s) of the update, a GPU waits for its host at every iteration. That is slow.")
    if report["fits"]:
        return "\n".join([*lines, "It fits."])
    advice = report["suggestions"] or ["a smaller model, shorter rows, or chips with more memory"]
    verdict = "It does NOT fit. Plan again with one of these, whose sizes are estimates:"
    return "\n".join([*lines, verdict, *(f"  {line}" for line in advice)])
