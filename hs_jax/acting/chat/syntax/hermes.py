"""`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Qwen2.5, Qwen3 and our fallback prompt write it."""

import re
from collections.abc import Sequence

from hs_jax.acting.chat.syntax.reading import OPEN, Block, ToolSyntax, closed, read_json_call
from hs_jax.core.trajectory.messages import ToolSpec

_OPENER = re.compile(OPEN)


def _read(text: str, start: int, tools: Sequence[ToolSpec]) -> Block | None:
    block = read_json_call(text, start + len(OPEN))
    return block and closed(text, block)


HERMES = ToolSyntax("hermes", lambda tools: _OPENER, _read)
