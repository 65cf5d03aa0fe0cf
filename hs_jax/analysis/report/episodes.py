"""One pass over stored episodes, which counts their conduct and draws the sample for the page."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tokenizers import Tokenizer

from hs_jax.analysis.breakdown import SubScores
from hs_jax.analysis.report.conduct import MARKS, Counts, count_conduct, total
from hs_jax.analysis.report.harnesses import level_names, setting_of
from hs_jax.analysis.report.runs import Evaluation, Run, suite_of
from hs_jax.analysis.report.sample import Entry, Sample
from hs_jax.analysis.report.transcript import pack
from hs_jax.analysis.trained import config_at, groups_without_signal, why_untrained
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.store import EPISODE
from hs_jax.workdir.layout import EPISODE_LOG, EPISODES, MODEL

MOST_STEPS = 12


@dataclass(frozen=True)
class Episodes:
    name: str
    sample: Sample
    scope: str = ""  # What was read, if not everything.
    conduct: dict[str, Counts] = field(default_factory=dict)  # By harness.
    sub_scores: dict[str, SubScores] = field(default_factory=dict)  # By suite, and under "" of all.


def read_evaluated(evaluation: Evaluation, featured: Collection[str], sample: Sample) -> Episodes:
    """Each `featured` task has its own share of the sample, as the page links to it."""
    episodes = Episodes(evaluation.name, sample)
    graded = defaultdict[str, list[Episode]](list, {"": []})
    file = evaluation.folder.path / EPISODE_LOG
    for episode in evaluation.episodes():
        for suite in {"", suite_of(episode.task)}:
            graded[suite].append(replace(episode, messages=(), calls=()))
        counts = count_conduct(episode, may_omit_tools=bool(evaluation.imported))
        episodes.conduct[episode.harness] = total([episodes.conduct.get(episode.harness, {}), counts])
        about = {"category": evaluation.category_of(episode.task), "untrained": ""}
        entry = functools.partial(_entry, episode, evaluation.trained_under, about, counts, {}, None, file)
        _offer(sample, episode, episode.task if episode.task in featured else episode.harness, entry)
    episodes.sub_scores.update({suite: SubScores.of(graded[suite]) for suite in sorted(graded)})
    return episodes


def read_trained(run: Run, sample: Sample) -> Episodes:
    """From evenly spaced steps, so that a long run takes no longer than a short one."""
    files = (run.folder / EPISODES).steps()
    spaced = np.linspace(len(files) - 1, 0, min(len(files), MOST_STEPS)).round().astype(int)[::-1]
    steps = [sorted(files)[index] for index in spaced]
    tokenizer, metrics = _tokenizer(run) if steps else None, {row["step"]: row for row in run.metrics}
    for step in steps:
        file = run.folder.path / EPISODES / files[step]
        batch = list((run.folder / EPISODES).rows(files[step], EPISODE))
        flat, config = groups_without_signal(batch), config_at(run.record, step)
        weights = {"main": 1.0} | {key: config.get(f"loss.{key}_weight", 0) for key in ("summary", "subagent", "dead")}
        for episode in batch:
            reason = why_untrained(episode, config, metrics.get(step), episode.group in flat)
            about = {"category": suite_of(episode.task), "untrained": reason}
            entry = functools.partial(_entry, episode, run.record.trained_under, about, None, weights, tokenizer, file)
            _offer(sample, episode, episode.harness, entry)
    scope = f"in {len(steps)} evenly spaced steps of {len(files)}" if len(steps) < len(files) else ""
    return Episodes(f"{run.name}, training", sample, scope)


def _offer(sample: Sample, episode: Episode, kind: str, entry: Callable[[], Entry]) -> None:
    stratum = kind, episode.status, (episode.reward or 0) >= 0.5
    sample.offer(stratum, derive_seed(episode.task, episode.harness, episode.step, episode.rollout), entry)


def _entry(
    episode: Episode,
    trained_under: Sequence[str],
    about: Mapping[str, str],
    counts: Counts | None,
    weights: Mapping[str, float],
    tokenizer: Tokenizer | None,
    file: object,
) -> Entry:
    counts = counts or count_conduct(episode)
    reward = episode.reward
    return {
        **{key: getattr(episode, key) for key in ("task", "harness", "step", "rollout", "status")},
        **about,
        "reward": reward if reward is not None and np.isfinite(reward) else None,
        "setting": setting_of(episode.harness, trained_under),
        "levels": level_names(episode.harness),
        "marks": [mark for mark in MARKS if counts.get(mark)],
        "packed": pack(episode, weights, tokenizer, file),
    }


def _tokenizer(run: Run) -> Tokenizer | None:
    """Without it the page shows messages, but not single tokens."""
    with contextlib.suppress(ValueError):
        return Tokenizer.from_buffer((run.folder / MODEL).read("tokenizer.json"))
    return None
