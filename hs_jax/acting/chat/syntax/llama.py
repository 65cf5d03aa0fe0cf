"""`{"name": ..., "parameters": ...}` with no tag around it, as Llama 3.1 and 3.2 write it."""

import re
from collections.abc import Sequence

from hs_jax.acting.chat.syntax.reading import Block, ToolSyntax, read_json_call
from hs_jax.core.trajectory.messages import ToolSpec

_TAG = "<|python_tag|>"  # The models often put it first, though the template does not.
_SEPARATOR = re.compile(r"(\s*;)?")


def _opener(tools: Sequence[ToolSpec]) -> re.Pattern[str]:
    """An answer may be JSON too, so an object counts only if it names a tool or goes on to arguments, and stands
    at the start of a line or after another call.

    `<function=` opens another form that these models know, which is reported as malformed.
    """
    known = "|".join(re.escape(tool.name) for tool in tools) or "(?!)"
    head = r'(^|(?<=[;}]))[ \t]*\{\s*("type"\s*:\s*"function"\s*,\s*)?"(name|function)"\s*:\s*'
    call = rf'{head}("({known})"|"[\w.-]*"\s*,\s*"(parameters|arguments)"\s*:(?!\s*\d))|^\{{\s*"parameters"\s*:'
    return re.compile(rf"{re.escape(_TAG)}(\s*\{{)?|^<function=|" + call.replace('"', "[\"']"), re.MULTILINE)


def _read(text: str, start: int, tools: Sequence[ToolSpec]) -> Block | None:
    block = read_json_call(text, start + len(_TAG) * text.startswith(_TAG, start))
    separator = block and _SEPARATOR.match(text, block.end)
    return block._replace(end=separator.end()) if block and separator else None


LLAMA = ToolSyntax("llama", _opener, _read, sign='\n{"name": "probe", "parameters"', end_of_call="<|eom_id|>")
