"""How much of a run each harness got."""

from collections import Counter

from hs_jax.core.terminal import say
from hs_jax.jobs.setup.preflight import Arena
from hs_jax.jobs.training.prepare import Plan
from hs_jax.workdir.writer import Workdir

_PER_LINE = 6


def print_exposure(plan: Plan, workdir: Workdir) -> None:
    if not isinstance(plan.source, Arena):
        return
    episodes = Counter(dict.fromkeys(plan.source.harnesses, 0))
    for row in workdir.read_metrics():
        episodes.update({name: own["episodes"] for name, own in row["harnesses"].items()})
    width = len(str(max(episodes.values())))
    cells = [f"{name} {count:{width}}" for name, count in episodes.items()]
    lines = ["  " + "   ".join(cells[start : start + _PER_LINE]) for start in range(0, len(cells), _PER_LINE)]
    say("\n".join(["Episodes under each harness:", *lines]))
