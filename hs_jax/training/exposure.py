"""How much of a run each harness got."""

from collections import Counter

from hs_jax.experiment.preflight import Arena
from hs_jax.experiment.terminal import say
from hs_jax.experiment.workdir import Workdir
from hs_jax.training.plan import Plan
from hs_jax.trajectory.logs import whole_lines

_PER_LINE = 6


def print_exposure(plan: Plan, workdir: Workdir) -> None:
    if not isinstance(plan.source, Arena):
        return
    episodes = Counter(dict.fromkeys(plan.source.harnesses, 0))
    for _, row in whole_lines(workdir.metrics):
        episodes.update({name: own["episodes"] for name, own in row["harnesses"].items()})
    width = len(str(max(episodes.values())))
    cells = [f"{name} {count:{width}}" for name, count in episodes.items()]
    lines = ["  " + "   ".join(cells[start : start + _PER_LINE]) for start in range(0, len(cells), _PER_LINE)]
    say("\n".join(["Episodes under each harness:", *lines]))
