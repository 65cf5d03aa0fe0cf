"""What a step's episodes say: rewards, statuses and signs of trouble, overall, by harness and by task set."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from hs_jax.analysis.breakdown import mean_scores, task_set_of
from hs_jax.analysis.statistics import ROUNDING
from hs_jax.analysis.trained import groups_without_signal
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.pruning import count_dead_leaves, count_leaves, count_prefix_breaks
from hs_jax.core.trajectory.tree import tools_of

PASS = 1 - ROUNDING
MAX_SCORES, MAX_NAME_CHARS = 20, 100  # Of one task set in one step.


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
        "groups_flat": len(groups_without_signal(episodes)),
        "advantage_abs_mean": _mean(graded),
        "tools": _calls_by_tool(episodes),
        **_score_metrics(episodes),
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
        "tool_calls": sum(map(_count_tool_calls, episodes)),
        "unparsed_calls": sum(reply.unparsed_calls for reply in replies),
        "malformed_fraction": _mean([malformed for episode in episodes for malformed in _attempts(episode)]),
        "compactions": sum(call.role == "summary" for call in calls),
        "summaries_empty": sum(call.role == "summary" and not call.reply.message.content for call in calls),
        "subagent_calls": sum(call.role == "subagent" for call in calls),
        "leaves": sum(count_leaves(episode.calls) for episode in episodes),
        "dead_leaves": sum(count_dead_leaves(episode.calls) for episode in episodes),
        "prefix_breaks": sum(count_prefix_breaks(episode.calls) for episode in episodes),
        "episodes_dropped": sum(episode.dropped for episode in episodes),
        "tokens_sampled": sum(len(call.tokens.sampled) for call in calls if call.tokens),
    }


def _count_tool_calls(episode: Episode) -> int:
    """A browser's commands may be written as text, and then only the actions that they led to show them."""
    written = sum(len(call.reply.message.tool_calls) for call in episode.calls if call.role == "main")
    return written or len(episode.screens)


def _attempts(episode: Episode) -> Iterator[bool]:
    """For each attempt to call a tool, whether it could not be read or names no tool that was offered."""
    for index, call in enumerate(episode.calls):
        if call.role == "main":
            offered = {tool.name for tool in tools_of(episode.calls, index)}
            yield from (attempt.name not in offered for attempt in call.reply.message.tool_calls)
            if not call.reply.truncated:  # Or the limit broke the call, which has a figure of its own.
                yield from [True] * call.reply.unparsed_calls


def _calls_by_tool(episodes: Sequence[Episode]) -> dict[str, int]:
    """Only of tools that were offered, since a model can invent names without end."""
    counts = Counter[str]()
    for episode in episodes:
        offered = {tool.name for call in episode.calls for tool in call.tools}
        calls = (call for message in episode.messages for call in message.tool_calls)
        counts.update(call.canonical_name or call.name for call in calls if call.name in offered)
    return dict(sorted(counts.items()))


def _score_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    by_set = defaultdict(list)
    for episode in episodes:
        by_set[task_set_of(episode.task)].append(episode)
    task_sets: dict[str, dict[str, Any]] = {
        name: {
            "reward_mean": _mean([episode.grade.reward for episode in own if episode.grade]),
            "episodes": len(own),
            "scores": _main_scores(own),
        }
        for name, own in sorted(by_set.items())
    }
    means, kept = mean_scores(episodes), sorted({name for own in task_sets.values() for name in own["scores"]})
    given = [episode.grade.scores for episode in episodes if episode.grade]
    return {
        "scores": {name: means[name] for name in kept},
        "scores_max": {name: max(scores[name] for scores in given if name in scores) for name in kept},
        "scores_left_out": len(means) - len(kept),
        "task_sets": task_sets,
    }


def _main_scores(episodes: Sequence[Episode]) -> dict[str, float]:
    """Where each task names its own checks, as in ClawGym, only the names that tasks share can make a curve."""
    means = {name: mean for name, mean in mean_scores(episodes).items() if len(name) <= MAX_NAME_CHARS}
    if len(means) <= MAX_SCORES:
        return means
    given = {(episode.task, name) for episode in episodes if episode.grade for name in episode.grade.scores}
    tasks_with, enough = Counter(name for _, name in given), min(2, len({task for task, _ in given}))
    shared = sorted((name for name in means if tasks_with[name] >= enough), key=lambda name: -tasks_with[name])
    return {name: means[name] for name in sorted(shared[:MAX_SCORES])}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
