"""What SFT learns from: stored episodes and JSONL chats, both as trees of calls."""

import dataclasses
import hashlib
import itertools
from dataclasses import dataclass, field

from hs_jax.acting.chat.chat_files import read_chat, read_tools
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_rows, user_path
from hs_jax.core.settings import SftSettings, split_list
from hs_jax.core.trajectory.store import EPISODE, episode_files_at
from hs_jax.core.trajectory.tree import Call


@dataclass
class Examples:
    calls: list[tuple[Call, ...]] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # The file and line of each.
    left_out: int = 0
    tasks: set[str] = field(default_factory=set)  # Known for stored episodes only, as are the harnesses.
    harnesses: set[str] = field(default_factory=set)
    fingerprints: dict[str, str] = field(default_factory=dict)


def read_examples(settings: SftSettings) -> Examples:
    """A chat without a reward is always kept. An episode without one is unfinished, and never is."""
    if not (sources := split_list(settings.data)):
        raise UserError("sft.data is not set. Add --config.sft.data=WORKDIR or FILE.jsonl.")
    tools = read_tools(user_path(settings.tools)) if settings.tools else ()
    examples, digest = Examples(), hashlib.sha256()
    for source in sources:
        if not (files := episode_files_at(source)):
            raise UserError(f"sft.data: {source} holds no .jsonl file.")
        for where, row in itertools.chain.from_iterable(map(read_rows, files)):
            if isinstance(row, dict) and "format_version" in row:
                episode = EPISODE.parse(row, where)
                calls = tuple(dataclasses.replace(call, tokens=None) for call in episode.calls)
                good = episode.reward is not None and episode.reward >= settings.min_reward
                if keep := good and bool(calls) and not episode.dropped:
                    examples.tasks.add(episode.task)
                    examples.harnesses.add(episode.harness)
            else:
                calls, reward = read_chat(row, where, tools)
                keep = reward is None or reward >= settings.min_reward
            if keep:
                examples.calls.append(calls)
                examples.sources.append(where)
                digest.update(ascii(row).encode())
            else:
                examples.left_out += 1
    if not examples.calls:
        reason = f"all {examples.left_out} have no reward or one below sft.min_reward={settings.min_reward:g}"
        raise UserError(
            f"sft.data: nothing to learn from in {settings.data}" + (f": {reason}." if examples.left_out else ".")
        )
    examples.fingerprints = {
        "sft.data": digest.hexdigest(),
        "sft.tools": hashlib.sha256(ascii(tools).encode()).hexdigest(),
    }
    return examples
