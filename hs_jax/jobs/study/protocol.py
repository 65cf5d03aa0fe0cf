"""What a study's config defines: its arms and seeds, and the settings of each run."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from hs_jax.core.config import config_file, load_config, settings_of
from hs_jax.core.errors import UserError, did_you_mean, validated
from hs_jax.core.plugins import call_plugin
from hs_jax.core.settings import Settings, split_list

_FolderName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]


class Arm(BaseModel, extra="forbid"):
    command: Literal["train", "sft", "eval"] = "train"  # With eval, the model is scored as it is.
    config: str = ""  # In place of the study's own get_config().
    overrides: dict[str, Any] = {}
    against: str = ""  # Another arm, to which the difference is given.
    paper: FiniteFloat | None = None  # In points.


class Study(BaseModel, extra="forbid"):
    arms: Annotated[dict[_FolderName, Arm], Field(min_length=1)]
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0, 1, 2]
    paper: str = ""  # What the arms' `paper` figures are.


@dataclass(frozen=True)
class Stage:
    """One command of one run."""

    command: str
    settings: Settings
    workdir: str


@dataclass(frozen=True)
class Run:
    arm: str
    settings: Settings
    training: Stage | None
    evaluation: Stage

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in (self.training, self.evaluation) if stage]

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.settings.seed}"


def load_study(name: str) -> Study:
    if name == "base":
        raise UserError("Name a study: --config=nano_study, --config=table1, or a file with get_study().")
    defined = call_plugin(f"{config_file(name)}:get_study")
    study = validated(Study.model_validate, defined, f"Config {name}: get_study() is not as docs/experiments.md says.")
    for label, arm in study.arms.items():
        if arm.against and arm.against not in study.arms:
            hint = did_you_mean(arm.against, study.arms)
            raise UserError(f"Config {name}: {label} is set against {arm.against}, which is no arm.{hint}")
    return study


def choose_seeds(study: Study, seeds: str | None) -> list[int]:
    if seeds is not None and not (split_list(seeds) and all(seed.isdecimal() for seed in split_list(seeds))):
        raise UserError(f"--seeds={seeds} must list whole numbers, as in --seeds=0,1,2.")
    return list(dict.fromkeys(study.seeds if seeds is None else map(int, split_list(seeds))))


def choose_arms(study: Study, patterns: str) -> dict[str, Arm]:
    for pattern in split_list(patterns) or [patterns]:
        if not fnmatch.filter(study.arms, pattern):
            raise UserError(f"--arms: no arm matches {pattern!r}. Choose from {', '.join(study.arms)}.")
    return {
        name: arm for name, arm in study.arms.items() if any(fnmatch.fnmatch(name, p) for p in split_list(patterns))
    }


def workdirs_of(root: str, arm: str, seed: int) -> tuple[str, str]:
    """Of the training, and of the evaluation."""
    folder = f"{root.rstrip('/')}/{arm}/seed_{seed}"
    return f"{folder}/train", f"{folder}/eval"


def plan_runs(
    name: str, arms: Mapping[str, Arm], seeds: Sequence[int], overrides: Mapping[str, Any], root: str
) -> list[Run]:
    """Seed by seed, so that a study that is half done compares all its arms."""
    if "seed" in overrides or any("seed" in arm.overrides for arm in arms.values()):
        raise UserError("A study sets the seed of each run. Use --seeds=0,1,2.")
    return [_plan_run(name, label, arm, seed, overrides, root) for seed in seeds for label, arm in arms.items()]


def _plan_run(name: str, label: str, arm: Arm, seed: int, overrides: Mapping[str, Any], root: str) -> Run:
    values = {
        key: value.replace("{seed}", str(seed)) if isinstance(value, str) else value
        for key, value in {**arm.overrides, **overrides}.items()
    }

    def settings_with(changes: Mapping[str, Any]) -> Settings:
        try:
            return settings_of(load_config(arm.config or name, {**values, "seed": seed, **changes}))
        except UserError as error:
            raise UserError(f"Arm {label}: {error}") from error

    settings, (trained, scored) = settings_with({}), workdirs_of(root, label, seed)
    if not settings.eval.tasks:
        raise UserError(f"Arm {label}: eval.tasks is not set, so it would have no score. Add --config.eval.tasks=...")
    if arm.command == "eval":
        return Run(label, settings, None, Stage("eval", settings, scored))
    training = Stage(arm.command, settings_with({} if settings.eval.every else {"eval.tasks": ""}), trained)
    return Run(
        label, settings, training, Stage("eval", settings_with({"model.path": trained, "model.step": 0}), scored)
    )
