"""The episodes of a workdir. A list reads only their outlines, and needs neither JAX nor a tokenizer."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rich.segment import Segment

from hs_jax.acting.chat.template import load_template
from hs_jax.analysis.outlines import Outline, read_outlines
from hs_jax.analysis.statistics import ROUNDING
from hs_jax.analysis.trained import config_at, groups_without_signal, updates_per_step, why_untrained
from hs_jax.core.config import DEFAULTS, changed, values_of
from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.models import find_model
from hs_jax.core.files.text import user_path
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say, warn
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.image_store import images_of, with_images
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.viewing.filters import Filters
from hs_jax.jobs.viewing.screen import Decode, Mark, Table, as_messages, as_tokens, print_episode
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.reader import StoredRun

HELD_OUT = "eval"  # Begins the id of an episode of a training run's evaluation.
COLUMNS = ("id", "step", "task", "harness", "status", "reward", "sub-scores, or error")
_MOST_SCORES, _MOST_CHARACTERS = 4, 80  # In a line of the list.


class _Log(NamedTuple):
    prefix: str  # Of its episodes' ids, which end in their line's number.
    folder: Folder
    name: str

    def outlines(self) -> Iterator[Outline]:
        return read_outlines(self.folder, self.name)


def stored_settings(run: StoredRun, step: float = math.inf) -> Settings:
    config = config_at(run.read_record(), step)
    return changed(Settings(), {key: value for key, value in config.items() if key in DEFAULTS})


def list_episodes(run: StoredRun, filters: Filters, held_out: bool) -> None:
    table = Table(*COLUMNS)
    for log in _logs(run, filters, held_out):
        kept = (one for one in log.outlines() if filters.keep(one.episode))
        table.print([row_of(f"{log.prefix}{one.number}", one.episode) for one in kept])
    has_others = not held_out and (run.folder / layout.EVALUATIONS).steps()
    hints = ["--show=ID prints one."] * bool(table.count) + ["--eval lists the held-out ones."] * bool(has_others)
    say(" ".join([f"{table.count:,} episode(s).", *hints]))


def show_episode(run: StoredRun, filters: Filters, held_out: bool, wanted: str) -> None:
    """The first that passes the filters and, unless `wanted` is empty, has that id."""
    if not re.fullmatch(rf"((({HELD_OUT})?\d+:)?\d+)?", wanted):
        raise UserError(f"--show={wanted}: write an id from the first column of `hs-jax episodes {run}`.")
    for log in _logs(run, filters, held_out):
        for one in log.outlines() if not wanted or wanted.rstrip("0123456789") == log.prefix else ():
            if wanted in ("", name := f"{log.prefix}{one.number}") and filters.keep(one.episode):
                return _show(run, log, name, one.whole())
    raise UserError(f"No episode {f'{wanted} ' * bool(wanted)}matches. `hs-jax episodes {run}` lists all.")


def whole_episodes(run: StoredRun, filters: Filters, held_out: bool) -> Iterator[tuple[str, Episode, str]]:
    """Those that pass the filters, each with its id and the name of the run's model."""
    settings = stored_settings(run)
    model = settings.endpoint.model if settings.endpoint.url else settings.model.path
    for log in _logs(run, filters, held_out):
        kept = (one for one in log.outlines() if filters.keep(one.episode))
        yield from (
            (f"{log.prefix}{one.number}", with_images(one.whole(), log.folder.path / log.name), model) for one in kept
        )


def _logs(run: StoredRun, filters: Filters, held_out: bool) -> list[_Log]:
    if run.read_record().command not in ("train", "sft"):
        return [_Log("", run.folder, layout.EPISODE_LOG)]
    folder = run.folder / (layout.EVALUATIONS if held_out else layout.EPISODES)
    names = folder.steps()
    steps = filters.steps_among(list(names))
    if held_out:
        return [_Log(f"{HELD_OUT}{step}:", folder / names[step], layout.EPISODE_LOG) for step in steps]
    return [_Log(f"{step}:", folder, names[step]) for step in steps]


def row_of(name: str, episode: Episode) -> list[str]:
    scores = episode.grade.scores if episode.grade else {}
    more = f" and {len(scores) - _MOST_SCORES} more" * (len(scores) > _MOST_SCORES)
    said = _listed(dict(list(scores.items())[:_MOST_SCORES]), " ") if episode.grade else " ".join(episode.error.split())
    said = said if len(said) <= _MOST_CHARACTERS else said[: _MOST_CHARACTERS - 3] + "..."
    reward = "-" if episode.reward is None else f"{episode.reward:.4g}"
    return [name, str(episode.step), episode.task, episode.harness, episode.status, reward, said + more]


def _listed(scores: Mapping[str, float], separator: str) -> str:
    return separator.join(f"{name}={score:.4g}" for name, score in scores.items())


def _show(run: StoredRun, log: _Log, name: str, episode: Episode) -> None:
    has_ids = bool(episode.calls) and all(call.tokens for call in episode.calls)
    is_training = log.prefix[:1].isdigit()
    verdict, marks = "no: " + ("it is held out" if log.prefix else "this run trains nothing"), list[Mark]()
    if is_training:
        verdict, marks = _in_the_update(run, episode, [one.episode for one in log.outlines()])
    decode = _decoder(run) if has_ids else None
    shown = "" if decode else "as messages, " + ("for want of a tokenizer" if has_ids else "without token ids")
    calls, marks = episode.calls, marks or [Mark()] * len(episode.calls)
    body = as_tokens(calls, marks, decode) if decode else as_messages(calls, episode.messages)
    print_with_facts(name, episode, {"trained": verdict, "shown": shown}, body)


def print_with_facts(name: str, episode: Episode, more: Mapping[str, str], body: Iterable[Segment]) -> None:
    grade = episode.grade
    facts = {
        "episode": f"{name}, rollout {episode.rollout} of step {episode.step}",
        "task": episode.task,
        "harness": episode.harness,
        "status": episode.status,
        "error": episode.error.strip(),
        "reward": f"{grade.reward:g}{', as the grader crashed' * grade.crashed}" if grade else "none",
        "scores": _listed(grade.scores, ", ") if grade else "",
        "images": "\n".join(f"{image.name}, {image.width} x {image.height}" for image in images_of(episode)),
        **more,
    }
    files = "\n".join(f"{change}: {path}" for path, change in episode.changed_files.items())
    print_episode(facts, body, {"the grader's output": grade.output if grade else "", "changed files": files})


def _in_the_update(run: StoredRun, episode: Episode, batch: Sequence[Episode]) -> tuple[str, list[Mark]]:
    """What became of it, in words and call by call."""
    settings, is_flat = stored_settings(run, episode.step), episode.group in groups_without_signal(batch)
    row = next((row for row in run.read_metrics() if row["step"] == episode.step), None)
    if reason := why_untrained(episode, values_of(settings), row, is_flat):
        return f"no: {reason}", []
    from hs_jax.jobs.viewing.marks import mark_calls  # These import JAX.
    from hs_jax.learning.update.batch import role_weights
    from hs_jax.learning.update.paths import episode_paths

    marks = mark_calls(episode.calls, episode_paths(episode.calls, 0, 0, role_weights(settings.loss)), settings.loss)
    said = [f"{sum(mark.trained for mark in marks)} tokens."]
    if settings.loss.algorithm != "ppo":
        rewards = [one.reward for one in batch if one.group == episode.group and one.reward is not None]
        said.append(_against_its_group(episode.reward or 0, rewards, is_flat))
    if row and row.get("update_skipped"):
        said.append(f"But one or more of its step's {updates_per_step(values_of(settings))} updates were skipped.")
    return " ".join(said), marks


def _against_its_group(reward: float, rewards: Sequence[float], is_flat: bool) -> str:
    if is_flat:
        return "Its whole group scored the same, so it gives no signal, and only loss.kl or loss.entropy acts on them."
    mean = fmean(rewards)
    if abs(reward - mean) <= ROUNDING:
        return "Its reward equals its group's mean, so its advantage is 0."
    side, push = ("above", "more") if reward > mean else ("below", "less")
    return f"Its reward is {side} its group's mean of {mean:.4g}, so they are made {push} likely."


def _decoder(run: StoredRun) -> Decode | None:
    try:
        return load_template(run.model if (run.folder / layout.MODEL).has("config.json") else _named_model(run)).decode
    except UserError as error:
        warn(f"The token ids cannot be decoded without the run's tokenizer. {error}")
        return None


def _named_model(run: StoredRun) -> Path:
    """Only training keeps a copy of its tokenizer. A relative path is also looked for above the workdir."""
    named = stored_settings(run).model
    path = named.path
    if isinstance(run.home, Path) and path != "nano" and not (is_url(path) or user_path(path).exists()):
        path = next((str(above / path) for above in run.home.parents if (above / path).is_dir()), path)
    if not (source := StoredRun.at(path)) and named.step:  # Or its name would be looked up on the Hub.
        raise UserError(f"The workdir {path} is not there.")
    model = Model(path, source.model if source else find_model(path, weights=False), source, named.step)
    with contextlib.suppress(UserError):  # The checkpoint may be gone, and is not needed.
        if run.read_record().fingerprints.get("model.path") not in (None, model.fingerprint()):
            warn(f"{path} has changed since this run. If its tokenizer has, the text below is wrong.")
    return model.folder
