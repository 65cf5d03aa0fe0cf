"""Traces one round of a side that uses JAX, and says where the device's time went."""

import collections
import contextlib
import re
import shutil
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from peers.cases import Figures
from peers.duel import Setup, Side, notes

_LISTED, _NAME_LENGTH = 15, 100
_HOLDS_OTHERS = re.compile(r"%?(while|cond|conditional|call)\b")  # Its time is that of the operations inside it.


class Span(NamedTuple):
    start: float  # In seconds.
    end: float
    name: str


def profile_round(side: Side, setup: Setup, trace: Path) -> Figures:
    """Also writes `trace`, which Perfetto opens."""
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with contextlib.closing(side(setup)) as work:
        next(work)  # It compiles.
        untraced = timeit.timeit(work.__next__, number=1)  # A trace slows a GPU's launches.
        with jax.profiler.trace(setup.scratch, profiler_options=options):
            seconds = timeit.timeit(work.__next__, number=1)
    trace.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(next(setup.scratch.rglob("*.trace.json.gz")), trace)
    profile = jax.profiler.ProfileData.from_file(str(next(setup.scratch.rglob("*.xplane.pb"))))
    return notes | {"untraced_seconds": untraced} | summarise(list(device_spans(profile, setup.platform)), seconds)


def device_spans(profile: Any, platform: str) -> Iterator[Span]:
    """A GPU has a line for each stream and a TPU one for its operations. A CPU's are among the host's threads."""
    plane_name, line_name = {
        "gpu": ("/device:GPU:0", "Stream #"),
        "tpu": ("/device:TPU:0", "XLA Ops"),
        "cpu": ("/host:CPU", ""),
    }[platform]
    lines = [line for plane in profile.planes if plane.name == plane_name for line in plane.lines]
    for event in (event for line in lines if line.name.startswith(line_name) for event in line.events):
        if (platform != "cpu" or "hlo_op" in dict(event.stats)) and not _HOLDS_OTHERS.match(event.name):
            yield Span(event.start_ns / 1e9, event.end_ns / 1e9, event.name[:_NAME_LENGTH])


def summarise(spans: Sequence[Span], seconds: float) -> Figures:
    """`busy` is the part of the round in which anything ran. An operation's `share` is of all operations' time."""
    if not spans:
        raise RuntimeError("The trace holds none of the device's operations. A GPU's need CUPTI.")
    busy, reached, spent = 0.0, 0.0, collections.Counter[str]()
    for start, end, name in sorted(spans):
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
        spent[name] += end - start
    calls = collections.Counter(span.name for span in spans)
    operations = [
        {"name": name, "share": total / spent.total(), "calls": calls[name]}
        for name, total in spent.most_common(_LISTED)
    ]
    return {"seconds": seconds, "busy": busy / seconds, "calls": len(spans), "operations": operations}
