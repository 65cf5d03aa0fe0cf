"""One pass over stored episodes, which counts their conduct and draws the sample for the page."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from hs_jax.analysis.report.conduct import MARKS, Counts, count_conduct, total
from hs_jax.analysis.report.harnesses import level_names, setting_of
from hs_jax.analysis.report.runs import Evaluation, Run, suite_of
from hs_jax.analysis.report.sample import Entry, Sample
from hs_jax.analysis.report.transcript import pack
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


def read_evaluated(evaluation: Evaluation, featured: Collection[str], sample: Sample) -> Episodes:
    """Each `featured` task has its own share of the sample, as the page links to it."""
    episodes = Episodes(evaluation.name, sample)
    for episode in evaluation.folder.rows(EPISODE_LOG, EPISODE):
        counts = count_conduct(episode)
        episodes.conduct[episode.harness] = total([episodes.conduct.get(episode.harness, {}), counts])
        about = {"category": evaluation.category_of(episode.task), "untrained": ""}
        entry = functools.partial(_entry, episode, evaluation.trained_under, about, counts, {}, None)
        _offer(sample, episode, episode.task if episode.task in featured else episode.harness, entry)
    return episodes


def read_trained(run: Run, sample: Sample) -> Episodes:
    """From evenly spaced steps, so that a long run takes no longer than a short one."""
    files = (run.folder / EPISODES).steps()
    spaced = np.linspace(len(files) - 1, 0, min(len(files), MOST_STEPS)).round().astype(int)[::-1]
    steps = [sorted(files)[index] for index in spaced]
    weights = {"main": 1.0} | {key: run.config.get(f"loss.{key}_weight", 0) for key in ("summary", "subagent", "dead")}
    tokenizer, metrics = _tokenizer(run) if steps else None, {row["step"]: row for row in run.metrics}
    for step in steps:
        batch = list((run.folder / EPISODES).rows(files[step], EPISODE))
        rewards: dict[tuple[int, str, str], set[float | None]] = defaultdict(set)
        for episode in batch:
            rewards[episode.group] |= {episode.reward} - {None}
        for episode in batch:
            reason = _why_untrained(episode, run.config, metrics.get(step), is_flat=len(rewards[episode.group]) == 1)
            about = {"category": suite_of(episode.task), "untrained": reason}
            entry = functools.partial(_entry, episode, run.record.trained_under, about, None, weights, tokenizer)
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
        "packed": pack(episode, weights, tokenizer),
    }


def _why_untrained(episode: Episode, config: Mapping[str, Any], row: Mapping[str, Any] | None, is_flat: bool) -> str:
    is_ppo = config.get("loss.algorithm") == "ppo"
    has_other_terms = config.get("loss.kl") or config.get("loss.entropy")
    reasons = {
        "it has no score": episode.grade is None,
        "it has too many dead branches": episode.dropped,
        "its step has not finished": row is None,
        "its step's update was skipped": row and row.get("update_skipped"),
        "only the critic learnt in its step": is_ppo and episode.step <= config.get("ppo.critic_warmup_steps", 0),
        "its whole group scored the same, so it has no advantage": is_flat and not (is_ppo or has_other_terms),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _tokenizer(run: Run) -> Tokenizer | None:
    """Without it the page shows messages, but not single tokens."""
    with contextlib.suppress(ValueError):
        return Tokenizer.from_buffer((run.folder / MODEL).read("tokenizer.json"))
    return None
