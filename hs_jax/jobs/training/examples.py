"""What SFT learns from: JSONL chats, and stored episodes and ATIF trajectories as trees of calls."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.chat.chat_files import Chat, read_chat, read_tools
from hs_jax.acting.chat.openai_format import Json
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.chat.tokenise import Deviation, Tokeniser
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_rows, user_path
from hs_jax.core.protocols import ImageLimitError
from hs_jax.core.settings import RolloutSettings, SftSettings, split_list
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.atif.load import load_atif
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.image_store import with_images
from hs_jax.core.trajectory.messages import Message, ToolSpec
from hs_jax.core.trajectory.store import EPISODE, episode_files_at
from hs_jax.core.trajectory.tree import Call
from hs_jax.workdir.reader import is_imported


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
        except ImageLimitError as error:
            raise UserError(f"{self.sources[index]}: {error}") from error
        return calls, sorted(tokeniser.deviations)

    def check_images(self, template: ChatTemplate, limits: RolloutSettings) -> None:
        for example, source in zip(self.items, self.sources, strict=True):
            if isinstance(example, Chat) and example.unread_images and template.processor:
                raise UserError(example.unread_images)
            try:
                TokenBudget(limits, 0).admit(template.images_in(_messages(example)))
            except ImageLimitError as error:
                raise UserError(f"{source}: {error}") from error


class _Record(NamedTuple):
    where: str
    value: Chat | Episode
    content: object  # What a resume must find unchanged.
    needs_reward: bool


def read_examples(settings: SftSettings) -> Examples:
    """A chat or a bare trajectory without a reward is kept. An episode or a trial without one is unfinished."""
    if not (sources := split_list(settings.data)):
        raise UserError("sft.data is not set. Add --config.sft.data=WORKDIR or FILE.jsonl.")
    tools, specs = read_tools(user_path(settings.tools)) if settings.tools else ((), ())
    examples, digest, unused_keys = Examples(), hashlib.sha256(), set[str]()
    for source in sources:
        for where, value, content, needs_reward in _records(source, tools, specs):
            example: Chat | tuple[Call, ...]
            keep = not needs_reward if value.reward is None else value.reward >= settings.min_reward
            if isinstance(value, Episode):
                example = tuple(dataclasses.replace(call, tokens=None) for call in value.calls)
                if keep := keep and bool(example) and not value.dropped:
                    examples.tasks.add(value.task)
                    examples.harnesses.add(value.harness)
            else:
                example = value
                unused_keys |= example.unused_keys
            if keep:
                examples.items.append(example)
                examples.sources.append(where)
                digest.update(ascii(content).encode())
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
    if names := [image.name for item in examples.items for said in _messages(item) for image in said.images]:
        examples.fingerprints["sft.data (images)"] = hashlib.sha256(ascii(names).encode()).hexdigest()
    return examples


def _messages(example: Chat | tuple[Call, ...]) -> list[Message]:
    parts: Sequence[Chat | Call] = [example] if isinstance(example, Chat) else example
    return [message for part in parts for message in part.messages]


def _records(source: str, tools: tuple[Json, ...], specs: Sequence[ToolSpec]) -> Iterator[_Record]:
    files = episode_files_at(source)
    if is_imported(source):
        if not (files and user_path(source).is_dir()):
            yield from _imported(source, specs)
            return
        warn(f"sft.data: only the .jsonl files of {source} are read. Move its ATIF trajectories to another folder.")
    if not files:
        raise UserError(f"sft.data: {source} holds no .jsonl file and no ATIF trajectory.")
    for file in files:
        for where, row in read_rows(file):
            if isinstance(row, dict) and "format_version" in row:
                yield _Record(where, with_images(EPISODE.parse(row, where), file), row, needs_reward=True)
            else:
                yield _Record(where, read_chat(row, where, tools, Path(str(file)).parent), row, needs_reward=False)


def _imported(source: str, specs: Sequence[ToolSpec]) -> Iterator[_Record]:
    """Most of Harbor's agents do not record their tools, so `sft.tools` stands in."""
    for item in load_atif(source).items:
        episode, calls = item.episode, item.episode.calls
        if not (item.is_ours or any(call.tools for call in calls)):
            calls = tuple(dataclasses.replace(c, tools=tuple(specs)) if c.parent is None else c for c in calls)
        yield _Record(item.where, dataclasses.replace(episode, calls=calls), item.digest, item.was_judged)
