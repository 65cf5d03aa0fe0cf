"""`checkpoint.best`: keeps the checkpoint with the highest validation score.

Scores compare only under one name and protocol. The best under each stays, so no resume makes a run delete one.
"""

from collections import defaultdict
from collections.abc import Iterable

from hs_jax.analysis.breakdown import mean_scores
from hs_jax.core.config import values_of
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.logs import write_json
from hs_jax.core.seeds import derive_seed
from hs_jax.core.terminal import printable, say, warn
from hs_jax.core.trajectory.store import EPISODE
from hs_jax.jobs.training.changes import SCORING_KEYS
from hs_jax.jobs.training.prepare import Plan
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import Cell, Validation, Validations
from hs_jax.workdir.writer import Workdir

_REWARD = "reward"


class Ranking:
    """Of the steps that have a checkpoint, and of step 0 for comparison."""

    def __init__(self, plan: Plan, workdir: Workdir) -> None:
        self._plan, self._workdir = plan, workdir
        self._name, self._protocol = plan.settings.checkpoint.best, _protocol_of(plan)
        stored = workdir.folder.record(layout.BEST, layout.VALIDATIONS) or Validations()
        # A step that was scored, but killed before its checkpoint was whole, is trained again.
        steps = [0, *kept] if (kept := workdir.kept_steps()) else []
        self._scores = [score for score in stored.scores if score.step in steps]
        for step in sorted(set(steps).difference(self.current)) if self._name else ():
            self._measure(step)  # As when the key is set only now.
        if self._scores != list(stored.scores):
            self._write()

    @property
    def current(self) -> dict[int, Validation]:
        return {one.step: one for one in self._scores if (one.name, one.protocol) == (self._name, self._protocol)}

    @property
    def best(self) -> Validation | None:
        return _best_of(self.current.values())

    @property
    def protected(self) -> set[int]:
        comparable = defaultdict(list)
        for score in self._scores:
            comparable[score.name, score.protocol].append(score)
        return {best.step for scores in comparable.values() if (best := _best_of(scores))}

    def add(self, step: int) -> None:
        """After the step's evaluation."""
        if not self._name:
            return
        if not self._measure(step):
            self._explain_no_score(step)
            return
        self._write()
        if (best := self.best) and best.step == step:
            say(f"step {step}: the best so far, with {best.name} {best.score:.4g}.")

    def _measure(self, step: int) -> bool:
        if (score := self._figures(step).get(self._name)) is None:
            return False
        outdated = self.current.get(step)
        self._scores = [one for one in self._scores if one is not outdated]
        self._scores.append(Validation(step, self._name, score, self._protocol))
        return True

    def _figures(self, step: int) -> dict[str, float]:
        """Empty unless the step's evaluation has every episode of the present protocol."""
        evaluator, folder = self._plan.evaluator, self._workdir.evaluation_of(step)
        assert evaluator is not None
        results = evaluator.results_in(folder)
        if len(results) < len(evaluator.tasks) * len(evaluator.arena.harnesses) * self._plan.settings.eval.runs:
            return {}
        if self._name == _REWARD:
            reward = evaluator.summarise(results)["pass_at_1"]["value"]
            return {} if reward is None else {_REWARD: reward}
        cells = {result.cell for result in results}
        episodes = Folder(folder).rows(layout.EPISODE_LOG, EPISODE)  # Without their images, which are not fetched.
        return mean_scores(e for e in episodes if Cell(e.task, e.harness, e.rollout) in cells)

    def _explain_no_score(self, step: int) -> None:
        problem = f"checkpoint.best: no episode in the evaluation of step {step} has a score named {self._name}."
        if step or self._name == _REWARD:
            warn(f"{problem} That step cannot be the best.")
            return
        names = list(dict.fromkeys([_REWARD, *self._figures(step)]))
        raise UserError(printable(f"{problem}{did_you_mean(self._name, names)} Choose from {', '.join(names)}."))

    def _write(self) -> None:
        write_json(self._workdir.path / layout.BEST, layout.VALIDATIONS.dump(Validations(self.best, self._scores)))


def print_best(plan: Plan, workdir: Workdir) -> None:
    if not (name := plan.settings.checkpoint.best):
        return
    if not (best := (ranking := Ranking(plan, workdir)).best):
        warn(f"checkpoint.best: no checkpoint has a score named {name}, so none is the best.")
        return
    lines = [f"The best checkpoint is step {best.step}, with {best.name} {best.score:.4g}."]
    if (start := ranking.current.get(0)) and start.score >= best.score:
        lines.append(f"That is no better than the {start.score:.4g} before training.")
    lines.append(f"To use it, give export --step={best.step}, and eval or train --config.model.step={best.step}.")
    print(printable(" ".join(lines)))


def _best_of(scores: Iterable[Validation]) -> Validation | None:
    """Of equals, the earliest. Step 0 has no checkpoint."""
    return max((one for one in scores if one.step), key=lambda one: (one.score, -one.step), default=None)


def _protocol_of(plan: Plan) -> str:
    """A digest of what a resume may change about an evaluation."""
    if not (evaluator := plan.evaluator):
        return ""
    values = values_of(plan.settings)
    limits = [f"{key}={values[key]}" for key in ("eval.runs", *SCORING_KEYS)]
    limits += [digest for key, digest in evaluator.arena.fingerprints.items() if key.startswith(layout.SOURCE)]
    return f"{derive_seed(*sorted(evaluator.tasks), *sorted(evaluator.arena.harnesses), *limits):016x}"
