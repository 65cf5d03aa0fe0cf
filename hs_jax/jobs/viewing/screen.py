"""Prints episodes. Brackets carry the marks, so that a pipe loses only the colours."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from hs_jax.core.trajectory.messages import Message, parts_of
from hs_jax.core.trajectory.tree import Call, token_ids, tokens_of

Decode = Callable[[Sequence[int]], str]

_LEGEND = "⟦trained⟧   ⟪a reply that is not trained⟫   All else is context."
_OURS = re.compile("[⟦⟧⟪⟫]|^═(?=══ )", re.MULTILINE)
_TRAINED, _UNTRAINED, _RULE = Style(color="green", bold=True), Style(color="yellow"), Style(color="cyan")
_LEAD_IN = 8  # Tokens.


class Table:
    """Prints rows as they come, so a column widens when a later row needs it."""

    def __init__(self, *header: str) -> None:
        self._header, self._widths, self.count = header, [0] * len(header), 0

    def print(self, rows: Sequence[Sequence[str]]) -> None:
        new = [self._header] * bool(rows and not self.count) + list(rows)
        self.count += len(rows)
        shown = [[as_text(cell).replace("\n", r"\n").replace("\t", r"\t") for cell in row] for row in new]
        self._widths = [max([width, *(len(row[at]) for row in shown)]) for at, width in enumerate(self._widths)]
        print(
            "".join("  ".join(map(str.ljust, row, self._widths)).rstrip() + "\n" for row in shown), end="", flush=True
        )


class Mark(NamedTuple):
    trained: int = 0  # How many tokens at the start of a call's reply.
    note: str = ""


def print_episode(facts: Mapping[str, str], body: Iterable[Segment], after: Mapping[str, str] | None = None) -> None:
    """Empty facts are left out."""
    lines = (f"{name + ':':9}{as_text(fact)}".replace("\n", "\n" + " " * 9) for name, fact in facts.items() if fact)
    parts = [Segment("\n".join([*lines, "", _LEGEND, ""])), *body]
    for title, text in (after or {}).items():
        parts += [_rule(title), Segment(as_text(text.rstrip()))] * bool(text.strip())
    console = Console()
    with console.capture() as captured:  # Left to write by itself, rich would turn a closed pipe into exit 1.
        console.print(Segments(parts), crop=False)
    print(captured.get())


def as_tokens(calls: Sequence[Call], marks: Sequence[Mark], decode: Decode) -> Iterator[Segment]:
    """Each call adds to its parent's tokens, so a shared start is printed once."""
    for index, (call, (trained, note)) in enumerate(zip(calls, marks, strict=True)):
        tokens, before = tokens_of(call), token_ids(calls, call.parent)
        prompt = [*before, *tokens.context]
        sizes = f"{len(prompt)} tokens in, {len(tokens.sampled)} out"
        yield _rule(", ".join(filter(None, [*_about(calls, index), sizes, note])))
        yield Segment(as_text(_decode_after(before, tokens.context, decode)))
        first, rest = tokens.sampled[:trained], tokens.sampled[trained:]
        if first:
            yield Segment(f"⟦{as_text(_decode_after(prompt, first, decode))}⟧", _TRAINED)
        if rest:
            yield Segment(f"⟪{as_text(_decode_after([*prompt, *first], rest, decode))}⟫", _UNTRAINED)


def as_messages(calls: Sequence[Call], messages: Sequence[Message]) -> Iterator[Segment]:
    """`messages` stand in if no call was recorded."""
    for index, call in enumerate(calls):
        yield _rule(", ".join(_about(calls, index)))
        tools = (f"[tool offered] {one.name}: {one.description} {_json(one.parameters)}\n" for one in call.tools)
        yield Segment(as_text("".join([*tools, *map(_with_role, call.messages)])) + "[assistant]\n")
        yield Segment(f"⟪{as_text(_words(call.reply.message))}⟫", _UNTRAINED)
    if messages and not calls:
        yield from (_rule("messages"), Segment(as_text("".join(map(_with_role, messages)))))


def as_text(text: str) -> str:
    """Control characters and our own marks are spelt out, as `\\x1b` is. `printable` would hide which, and tabs."""
    plain = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    return _OURS.sub(lambda match: ascii(match[0])[1:-1], plain)


def _rule(title: str) -> Segment:
    return Segment(f"\n═══ {title} ═══\n", _RULE)


def _about(calls: Sequence[Call], index: int) -> list[str]:
    call = calls[index]
    facts = {
        f"call {index + 1}": True,
        "in a new context": index and call.parent is None,
        f"branching off after call {(call.parent or 0) + 1}": call.parent not in (None, index - 1),
        call.role: call.role != "main",
        "dead": call.dead,
        "cut off": call.reply.truncated,
    }
    return [fact for fact, holds in facts.items() if holds]


def _decode_after(before: Sequence[int], ids: Sequence[int], decode: Decode) -> str:
    """SentencePiece drops the space that a text begins with."""
    lead = before[-_LEAD_IN:]
    start, whole = decode(lead), decode([*lead, *ids])
    return whole.removeprefix(start) if whole.startswith(start) else decode(ids)


def _with_role(message: Message) -> str:
    return f"[{message.role}]\n{_words(message)}\n"


def _words(message: Message) -> str:
    calls = (f"[call] {call.name} {_json(call.arguments)}" for call in message.tool_calls)
    parts = (part if isinstance(part, str) else f"[image] {part.name}" for part in parts_of(message))
    return "\n".join(filter(None, [message.reasoning and f"[thought] {message.reasoning}", *parts, *calls]))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
