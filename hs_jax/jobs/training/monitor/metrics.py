"""What a step's episodes say: rewards, statuses and signs of trouble, overall and for each harness."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.pruning import count_dead_leaves, count_leaves, count_prefix_breaks

PASS = 1 - 1e-9


def episode_metrics(episodes: Sequence[Episode], advantages: Iterable[float]) -> dict[str, Any]:
    by_harness, by_group = defaultdict(list), defaultdict(list)
    for episode in episodes:
        by_harness[episode.harness].append(episode)
        if episode.reward is not None:
            by_group[episode.group].append(episode.reward)
    graded = [abs(a) for a, episode in zip(advantages, episodes, strict=True) if episode.grade]
    ages = [e.step - 1 - call.tokens.weight_version for e in episodes for call in e.calls if call.tokens]
    return {
        **_summary(episodes),
        "staleness_mean": _mean(ages),
        "staleness_max": max(ages, default=None),
        "groups": len(by_group),
        "groups_all_fail": sum(max(rewards) <= 0 for rewards in by_group.values()),
        "groups_all_pass": sum(min(rewards) >= PASS for rewards in by_group.values()),
        "advantage_abs_mean": _mean(graded),
        "harnesses": {name: _summary(by_harness[name]) for name in sorted(by_harness)},
    }


def _summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    grades = [episode.grade for episode in episodes if episode.grade]
    calls = [call for episode in episodes for call in episode.calls]
    replies = [call.reply for call in calls if call.role == "main"]
    return {
        "reward_mean": _mean([grade.reward for grade in grades]),
        "episodes": len(episodes),
        "episodes_failed": len(episodes) - len(grades),
        "statuses": dict(sorted(Counter(str(episode.status) for episode in episodes).items())),
        "grader_crashes": sum(grade.crashed for grade in grades),
        "turns_mean": len(replies) / len(episodes),
        "truncated_fraction": _mean([reply.truncated for reply in replies]),
        "tool_calls": sum(len(reply.message.tool_calls) for reply in replies),
        "unparsed_calls": sum(reply.unparsed_calls for reply in replies),
        "compactions": sum(call.role == "summary" for call in calls),
        "summaries_empty": sum(call.role == "summary" and not call.reply.message.content for call in calls),
        "subagent_calls": sum(call.role == "subagent" for call in calls),
        "leaves": sum(count_leaves(episode.calls) for episode in episodes),
        "dead_leaves": sum(count_dead_leaves(episode.calls) for episode in episodes),
        "prefix_breaks": sum(count_prefix_breaks(episode.calls) for episode in episodes),
        "episodes_dropped": sum(episode.dropped for episode in episodes),
        "tokens_sampled": sum(len(call.tokens.sampled) for call in calls if call.tokens),
    }


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
