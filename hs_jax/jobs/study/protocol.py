"""What a study's config defines: its start, arms, seeds and evaluations."""

import fnmatch
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, model_validator

from hs_jax.core.config import config_file
from hs_jax.core.errors import UserError, did_you_mean, validated
from hs_jax.core.plugins import call_plugin, forget_edited_files
from hs_jax.core.settings import split_list

_FolderName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
Overrides = dict[str, Any]


class Recipe(BaseModel, extra="forbid"):
    """How a model is made."""

    command: Literal["train", "sft", "eval"] = "train"  # With eval, the model is scored as it is.
    config: str = ""  # In place of the study's own get_config().
    overrides: Overrides = {}
    demonstrations: Overrides | None = None  # Of an evaluation on the training tasks, whose episodes are `sft.data`.
    teacher: str = ""  # A plugin that replies there in place of the model.

    @model_validator(mode="after")
    def _uses_what_it_records(self) -> Self:
        if self.demonstrations is not None and self.command != "sft":
            raise ValueError("only the command sft learns from demonstrations")
        if self.teacher and self.demonstrations is None:
            raise ValueError("a teacher needs demonstrations")
        return self


class Start(Recipe):
    command: Literal["train", "sft"] = "sft"


class Arm(Recipe):
    against: str = ""  # Other arms, to which the difference is given.
    paper: FiniteFloat | None = None  # In points.
    evaluations: list[str] | None = None  # Which of the study's it gets, if not all.


class Study(BaseModel, extra="forbid"):
    arms: Annotated[dict[_FolderName, Arm], Field(min_length=1)]
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0, 1, 2]
    paper: str = ""  # What the arms' `paper` figures are.
    start: Start | None = None  # Trained once, as the model of every run.
    evaluations: dict[_FolderName, Overrides] = {}  # Of a run, besides the config's own.


def load_study(name: str) -> Study:
    if name == "base":
        raise UserError("Name a study: --config=nano_study, --config=table1, or a file with get_study().")
    forget_edited_files()
    defined = call_plugin(f"{config_file(name)}:get_study")
    study = validated(Study.model_validate, defined, f"Config {name}: get_study() is not as docs/experiments.md says.")
    for label, arm in study.arms.items():
        for other in split_list(arm.against):
            if other not in study.arms:
                hint = did_you_mean(other, study.arms)
                raise UserError(f"Config {name}: {label} is set against {other}, which is no arm.{hint}")
        for wanted in arm.evaluations or ():
            if wanted not in study.evaluations:
                hint = did_you_mean(wanted, study.evaluations)
                raise UserError(f"Config {name}: {label} asks for {wanted}, which is not among the evaluations.{hint}")
        if study.start and arm.overrides.keys() & {"model.path", "model.step"}:
            raise UserError(f"Config {name}: {label} names a model, but every arm begins with the study's start.")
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
