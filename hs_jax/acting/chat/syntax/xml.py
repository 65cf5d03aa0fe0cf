"""`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, as Qwen3.5 writes it.

Nothing is escaped, so a value cannot hold the tags that would end it: `</parameter>` before the next tag, a line that
opens a parameter, or the end of a call. Only the tool's schema tells the number 1 from the string "1".
"""

import re
from collections.abc import Sequence

from hs_jax.acting.chat.syntax.reading import CLOSE, OPEN, Block, ToolSyntax, closed, is_storable
from hs_jax.acting.chat.syntax.values import typed_arguments
from hs_jax.core.trajectory.messages import ToolSpec

# Qwen3-Coder often leaves out the outer tag.
_OPENER = re.compile(rf"{OPEN}(\s*<function=)?|^<function=", re.MULTILINE)
_FUNCTION = re.compile(rf"(?:{OPEN}\s*)?<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
_END_OF_VALUE = re.compile(r"</parameter>(?=\s*(<parameter=|</function>))")
# In a value on lines of its own, two tags in the middle of a line are text.
_END_OF_LINES = re.compile(r"^</parameter>(?=\s*<parameter=)|</parameter>(?= *\n\s*<parameter=|\s*</function>)", re.M)
_END_OF_FUNCTION = re.compile(r"\s*</function>")
# A value that holds one of these has lost its closing tag, and would swallow what follows it.
_OVERRUN = re.compile(rf"^<parameter=|</function>\s*{CLOSE}|{OPEN}\s*<function=", re.MULTILINE)


def _read(text: str, start: int, tools: Sequence[ToolSpec]) -> Block | None:
    if not (function := _FUNCTION.match(text, start)):
        return None
    name, written, position = function[1].strip(), dict[str, str](), function.end()
    while parameter := _PARAMETER.match(text, position):
        ending = _END_OF_LINES if text.startswith("\n", parameter.end()) else _END_OF_VALUE
        end = ending.search(text, parameter.end())
        if not end or _OVERRUN.search(text, parameter.end(), end.start()):
            return None
        # Only the template's own two newlines go: a file's indentation and last newline are part of it.
        written[parameter[1].strip()] = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        position = end.end()
    if not (end := _END_OF_FUNCTION.match(text, position)) or not is_storable([name, written]):
        return None
    schema = next((tool.parameters for tool in tools if tool.name == name), {})
    return closed(text, Block(name, typed_arguments(written, schema), end.end()))


def _quotes_a_call(text: str, position: int) -> bool:
    if not (following := _OPENER.search(text, position)):
        return False
    before = text[position : following.start()]
    return "<parameter=" in before and not before.rstrip().endswith(("</function>", CLOSE))


XML = ToolSyntax("xml", lambda tools: _OPENER, _read, sign="<function=probe>", quotes_a_call=_quotes_a_call)
