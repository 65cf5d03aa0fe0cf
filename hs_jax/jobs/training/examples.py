"""What SFT learns from: JSONL chats, and stored episodes as trees of calls."""

import dataclasses
import hashlib
import itertools
from dataclasses import dataclass, field

import jinja2

from hs_jax.acting.chat.chat_files import Chat, read_chat, read_tools
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.chat.tokenise import Deviation, Tokeniser
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_rows, user_path
from hs_jax.core.settings import SftSettings, split_list
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.store import EPISODE, episode_files_at
from hs_jax.core.trajectory.tree import Call


@dataclass
class Examples:
    items: list[Chat | tuple[Call, ...]] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # The file and line of each.
    left_out: int = 0
    tasks: set[str] = field(default_factory=set)  # Known for stored episodes only, as are the harnesses.
    harnesses: set[str] = field(default_factory=set)
    fingerprints: dict[str, str] = field(default_factory=dict)

    def tokenised(self, index: int, template: ChatTemplate) -> tuple[tuple[Call, ...], list[Deviation]]:
        example, tokeniser = self.items[index], Tokeniser(template)
        try:
            calls = tokeniser.chat(example) if isinstance(example, Chat) else tokeniser.episode(example)
        except jinja2.TemplateError as error:
            raise UserError(f"{self.sources[index]}: the chat template refuses it: {error}") from error
        return calls, sorted(tokeniser.deviations)


def read_examples(settings: SftSettings) -> Examples:
    """A chat without a reward is always kept. An episode without one is unfinished, and never is."""
    if not (sources := split_list(settings.data)):
        raise UserError("sft.data is not set. Add --config.sft.data=WORKDIR or FILE.jsonl.")
    tools, specs = read_tools(user_path(settings.tools)) if settings.tools else ((), ())
    examples, digest, unused_keys = Examples(), hashlib.sha256(), set[str]()
    for source in sources:
        if not (files := episode_files_at(source)):
            raise UserError(f"sft.data: {source} holds no .jsonl file.")
        for where, row in itertools.chain.from_iterable(map(read_rows, files)):
            example: Chat | tuple[Call, ...]
            if isinstance(row, dict) and "format_version" in row:
                episode = EPISODE.parse(row, where)
                example = tuple(dataclasses.replace(call, tokens=None) for call in episode.calls)
                good = episode.reward is not None and episode.reward >= settings.min_reward
                if keep := good and bool(example) and not episode.dropped:
                    examples.tasks.add(episode.task)
                    examples.harnesses.add(episode.harness)
            else:
                example = read_chat(row, where, tools)
                keep = example.reward is None or example.reward >= settings.min_reward
                unused_keys |= example.unused_keys
            if keep:
                examples.items.append(example)
                examples.sources.append(where)
                digest.update(ascii(row).encode())
            else:
                examples.left_out += 1
    if not examples.items:
        reason = f"all {examples.left_out} have no reward or one below sft.min_reward={settings.min_reward:g}"
        raise UserError(
            f"sft.data: nothing to learn from in {settings.data}" + (f": {reason}." if examples.left_out else ".")
        )
    if unused_keys:
        warn(f"sft.data: these keys of the chats are not used: {', '.join(sorted(unused_keys))}")
    chats = zip(examples.sources, examples.items, strict=True)
    if padded := [where for where, chat in chats if isinstance(chat, Chat) and chat.lost_nulls]:
        warn(
            f"sft.data: {len(padded)} chats look padded by `datasets`, as {padded[0]} does, so null arguments that "
            "their tool does not require are taken out. To keep one, write the arguments as a string of JSON."
        )
    examples.fingerprints = {
        "sft.data": digest.hexdigest(),
        "sft.tools": hashlib.sha256(ascii(specs).encode()).hexdigest(),
    }
    return examples
