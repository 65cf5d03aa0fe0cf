"""Whether the update learnt from a stored episode. Tests hold this to the batches that `learning/update` makes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from hs_jax.analysis.statistics import ROUNDING
from hs_jax.core.config import flatten
from hs_jax.core.trajectory.episode import Episode
from hs_jax.workdir.layout import RunRecord


def config_at(record: RunRecord, step: float) -> dict[str, Any]:
    """Flat, and without the changes that later resumes made."""
    return flatten(record.config) | {one.key: one.old for one in reversed(record.changes) if one.step >= step}


def groups_without_signal(episodes: Iterable[Episode]) -> set[tuple[int, str, str]]:
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            rewards[episode.group].append(episode.reward)
    return {group for group, own in rewards.items() if max(own) - min(own) <= ROUNDING}


def why_untrained(episode: Episode, config: Mapping[str, Any], row: Mapping[str, Any] | None, is_flat: bool) -> str:
    """Empty if it was trained. `config` is flat, and `row` holds the metrics of the episode's step."""
    is_ppo = config.get("loss.algorithm") == "ppo"
    has_other_terms = config.get("loss.kl") or config.get("loss.entropy")
    reasons = {
        "it has no score": episode.grade is None,
        "its group gave no signal, so train.refill set it aside": episode.set_aside,
        "it has too many dead branches": episode.dropped,
        "its step has not finished": row is None,
        "its step's update was skipped": row and row.get("update_skipped") and updates_per_step(config) == 1,
        "only the critic learnt in its step": is_ppo and episode.step <= config.get("ppo.critic_warmup_steps", 0),
        "its whole group scored the same, so it gives no signal": is_flat and not (is_ppo or has_other_terms),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def updates_per_step(config: Mapping[str, Any]) -> int:
    return config.get("train.minibatches", 1) * config.get("train.epochs", 1)
