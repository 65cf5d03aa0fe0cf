"""Finds the trajectories in an ATIF file, a folder of them, or Harbor's trials and jobs, and makes episodes of them."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.text import is_stray, read_json, read_text, user_path
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.atif.schema import OURS, Trajectory
from hs_jax.core.trajectory.atif.steps import Reader
from hs_jax.core.trajectory.atif.trials import Outcome, Trial, is_trial, trial_around
from hs_jax.core.trajectory.episode import Episode, Grade, Status
from hs_jax.core.trajectory.image_store import with_images
from hs_jax.core.trajectory.store import EPISODE

_SIGN = re.compile(r'"schema_version"\s*:\s*"ATIF')  # It cannot stand within a string, where each quote is escaped.
_OF_A_JOB = ("config.json", "lock.json", "result.json")
_MOST_NAMED = 5


@dataclass(frozen=True)
class Loaded:
    episode: Episode  # Its calls never have tokens.
    where: str
    model: str
    digest: str  # Of its trajectories.
    is_ours: bool
    was_judged: bool  # False for a bare trajectory, which nothing has tried to reward.


class Imported(NamedTuple):
    items: Sequence[Loaded]
    warnings: Sequence[str]

    @property
    def episodes(self) -> list[Episode]:
        return [item.episode for item in self.items]


class _Extra(BaseModel):
    reward: Annotated[FiniteFloat, Field(strict=True)] | None = None


def holds_atif(location: str) -> bool:
    """Looks no deeper than a folder of jobs, since any folder may be named by mistake."""
    if not location or is_url(location):
        return False
    if not os.path.isdir(path := user_path(location)):  # noqa: PTH112 (it never raises)
        return _is_atif(path)
    with contextlib.suppress(OSError):
        folders = itertools.chain([path], path.glob("*/"), path.glob("*/*/"))
        return any(map(_is_atif, path.iterdir())) or any(map(is_trial, folders))
    return False


def load_atif(location: str) -> Imported:
    """It warns of whatever it leaves out or cannot take as written."""
    found, used, notes = dict[Path, tuple[Loaded, set[str]]](), set[Path](), defaultdict[str, list[str]](list)
    for path in _sources(user_path(location), notes):
        if path.resolve() in used:
            continue
        try:
            loaded = _load(path, reader := Reader())
        except RecursionError as error:
            raise UserError(f"{path}: its sub-agents are nested too deeply.") from error
        for part in reader.files:  # It is a continuation or a sub-agent, and came first by its name.
            found.pop(part, None)
        found[path.resolve()] = loaded, reader.notes
        used |= reader.files
    for loaded, own in found.values():
        for note in sorted(own):
            notes[note].append(loaded.where)
    warnings = [f"{note}: {_listed(places)}." for note, places in notes.items()]
    for warning in warnings:
        warn(warning)
    return Imported(_told_apart([loaded for loaded, _ in found.values()]), warnings)


def _is_atif(path: Path) -> bool:
    with contextlib.suppress(UserError):  # Whatever reads it next explains it.
        is_json = path.suffix.lower() == ".json" and os.path.isfile(path)  # noqa: PTH113
        return is_json and bool(_SIGN.search(read_text(path)))
    return False


def _sources(path: Path, notes: dict[str, list[str]]) -> Iterator[Path]:
    """Trials and ATIF files, in order."""
    if not path.is_dir() or is_trial(path):
        yield path
        return
    for entry in sorted(one for one in path.iterdir() if not (one.name.startswith(".") or is_stray(one))):
        if _is_atif(entry) or (entry.is_dir() and (not entry.is_symlink() or is_trial(entry))):
            yield from _sources(entry, notes)
        elif entry.is_dir():
            notes["A link to a folder is not followed"].append(str(entry))
        elif entry.suffix.lower() in (".json", ".jsonl"):
            if entry.suffix.lower() == ".json" and entry.is_file():
                read_json(entry)  # A damaged one may have been a trajectory.
            if entry.name not in _OF_A_JOB:
                notes["A file that is no ATIF trajectory is left out"].append(str(entry))


def _load(path: Path, reader: Reader) -> Loaded:
    trial = Trial(folder) if (folder := path if path.is_dir() else trial_around(path)) else None
    documents = [reader.read(file) for file in (trial.trajectories if trial and path.is_dir() else [path])]
    calls, first = reader.calls(), next(iter(documents), None)
    agent, model = (first.agent.name, first.agent.model_name) if first else ("unknown", "")
    is_ours = bool(first and OURS in first.extra and not trial)
    if trial:
        episode = _episode(trial.task, trial.agent or agent, trial.outcome(has_acted=bool(calls)), reader)
        reader.notes |= trial.notes
    else:
        episode = _of_a_file(documents[0], path, reader)
    if not is_ours and any(call.reply.message.tool_calls for call in calls) and not any(call.tools for call in calls):
        reader.notes.add("Tools are called but not defined, so calls go unchecked, and SFT offers those of sft.tools")
    episode, model = dataclasses.replace(episode, calls=calls), (trial.model if trial else "") or model
    return Loaded(episode, str(path), model, reader.digest.hexdigest(), is_ours, was_judged=is_ours or bool(trial))


def _of_a_file(document: Trajectory, path: Path, reader: Reader) -> Episode:
    """`extra.reward` is the reward, also where an export's has been edited."""
    extra = document.extra
    reward = validated(_Extra.model_validate, extra, f"{path} has an invalid `extra`.").reward
    if OURS not in extra:
        outcome = Outcome(Status.UNREWARDED) if reward is None else Outcome(Status.COMPLETED, Grade(reward))
        return _episode(path.stem, document.agent.name, outcome, reader)
    named = {key: extra.get(key) for key in ("task", "harness", "status")}
    episode = EPISODE.parse(extra[OURS] | named if isinstance(extra[OURS], dict) else None, f"{path}, extra.{OURS}")
    grade = None if reward is None else dataclasses.replace(episode.grade or Grade(reward), reward=reward)
    return dataclasses.replace(with_images(episode, path), grade=grade)


def _episode(task: str, harness: str, outcome: Outcome, reader: Reader) -> Episode:
    messages = tuple(reader.transcript)
    return Episode(task=task, harness=harness, step=0, rollout=0, seed=0, messages=messages, **outcome._asdict())


def _told_apart(items: Sequence[Loaded]) -> list[Loaded]:
    """Numbers the tries of a task. A job may run one agent on several models, whose scores must not be pooled."""
    has_several = len({item.model for item in items if item.model and not item.is_ours}) > 1
    tries, done = Counter[tuple[str, str]](), []
    for item in items:
        episode = item.episode
        if not item.is_ours:
            harness = episode.harness + f" on {item.model}" * (has_several and bool(item.model))
            episode = dataclasses.replace(episode, harness=harness, rollout=tries[episode.task, harness])
            tries[episode.task, harness] += 1
        done.append(dataclasses.replace(item, episode=episode))
    return done


def _listed(places: Sequence[str]) -> str:
    more = len(places) - _MOST_NAMED
    return ", ".join(places[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
