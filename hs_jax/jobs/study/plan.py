"""From a study's config to the settings and the workdir of each command.

ROOT/start/        demonstrations/  train/
ROOT/ARM/seed_N/   demonstrations/  train/  eval/  eval_NAME/  result.json
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hs_jax.core.config import load_config, settings_of
from hs_jax.core.errors import UserError
from hs_jax.core.settings import ModelSettings, Settings
from hs_jax.jobs.study.protocol import Overrides, Recipe, Start, Study

START, DEMONSTRATIONS, TRAINING, EVALUATION = "start", "demonstrations", "train", "eval"
HELD_OUT = "held out"  # The config's own evaluation. No other can have a space in its name.

_SettingsWith = Callable[[Overrides], Settings]


@dataclass(frozen=True)
class Stage:
    """One command of one run."""

    command: str
    settings: Settings
    workdir: str
    teacher: str = ""


@dataclass(frozen=True)
class Run:
    arm: str  # Empty for the start.
    settings: Settings
    folder: str
    demonstrations: Stage | None = None
    training: Stage | None = None
    evaluations: Sequence[Stage] = ()
    start: "Run | None" = None

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in (self.demonstrations, self.training, *self.evaluations) if stage]

    @property
    def origin(self) -> ModelSettings:
        """The model that exists before the study has trained anything."""
        return (self.start or self).settings.model

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.settings.seed}" if self.arm else "the start"


def start_folder(root: str) -> str:
    return f"{root.rstrip('/')}/{START}"


def run_folder(root: str, arm: str, seed: int) -> str:
    return f"{root.rstrip('/')}/{arm}/seed_{seed}"


def evaluation_folders(study: Study) -> dict[str, str]:
    return {HELD_OUT: EVALUATION, **{name: f"{EVALUATION}_{name}" for name in study.evaluations}}


def plan_runs(
    name: str, study: Study, arms: Collection[str], seeds: Sequence[int], overrides: Mapping[str, Any], root: str
) -> list[Run]:
    """Seed by seed, so that a study that is half done compares all its arms."""
    recipes = [study.arms[arm] for arm in arms]
    given = [overrides, *study.evaluations.values(), *(one.overrides for one in recipes)]
    if any("seed" in keys for keys in given):
        raise UserError("A study sets the seed of each run. Use --seeds=0,1,2.")
    start = _plan_start(name, study.start, overrides, root) if study.start else None
    return [_plan_run(name, study, arm, seed, overrides, root, start) for seed in seeds for arm in arms]


def _plan_start(name: str, start: Start, overrides: Mapping[str, Any], root: str) -> Run:
    """Its own overrides win, since a learning rate or a length on the command line is meant for the arms."""
    settings_with = _loader("The start", start.config or name, {**overrides, **start.overrides})
    folder = start_folder(root)
    return Run("", settings_with({}), folder, *_making_of(start, settings_with, folder))


def _plan_run(
    name: str, study: Study, label: str, seed: int, overrides: Mapping[str, Any], root: str, start: Run | None
) -> Run:
    arm, folder = study.arms[label], run_folder(root, label, seed)
    begun = _model_of(start.training) if start else {}
    settings_with = _loader(f"Arm {label}", arm.config or name, {**arm.overrides, **overrides, **begun, "seed": seed})
    demonstrations, training = _making_of(arm, settings_with, folder)
    evaluations = [
        Stage("eval", settings_with(study.evaluations.get(key, {}) | _model_of(training)), f"{folder}/{part}")
        for key, part in evaluation_folders(study).items()
        if arm.evaluations is None or key in (HELD_OUT, *arm.evaluations)
    ]
    if not all(stage.settings.eval.tasks for stage in evaluations):
        raise UserError(f"Arm {label}: eval.tasks is not set, so it would have no score. Add --config.eval.tasks=...")
    return Run(label, settings_with({}), folder, demonstrations, training, evaluations, start)


def _making_of(recipe: Recipe, settings_with: _SettingsWith, folder: str) -> tuple[Stage | None, Stage | None]:
    """The demonstrations and the training."""
    if recipe.command == "eval":
        return None, None
    settings, demonstrations = settings_with({}), None
    changes = {} if settings.eval.every else {"eval.tasks": ""}
    if recipe.demonstrations is not None:
        trained_on = {"eval.tasks": settings.tasks.train, "harnesses.heldout": settings.harnesses.train}
        recorded = settings_with(trained_on | {"eval.limit": 0, "eval.runs": 1} | recipe.demonstrations)
        demonstrations = Stage("eval", recorded, f"{folder}/{DEMONSTRATIONS}", recipe.teacher)
        changes["sft.data"] = demonstrations.workdir
    return demonstrations, Stage(recipe.command, settings_with(changes), f"{folder}/{TRAINING}")


def _model_of(training: Stage | None) -> Overrides:
    return {"model.path": training.workdir, "model.step": 0} if training else {}


def _loader(title: str, config: str, overrides: Overrides) -> _SettingsWith:
    def settings_with(changes: Overrides) -> Settings:
        seed = str(overrides.get("seed", 0))
        values = {k: v.replace("{seed}", seed) if isinstance(v, str) else v for k, v in (overrides | changes).items()}
        try:
            return settings_of(load_config(config, values))
        except UserError as error:
            raise UserError(f"{title}: {error}") from error

    return settings_with
