"""The tools that every white-box harness offers."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hs_jax.acting.harness.tools.commands import Bash, CodeInterpreter
from hs_jax.acting.harness.tools.corpus import Corpus, open_corpus
from hs_jax.acting.harness.tools.editor import FileEditor
from hs_jax.acting.harness.tools.fetch import WebFetch
from hs_jax.acting.harness.tools.search import WebSearch
from hs_jax.core.errors import ToolError, UserError
from hs_jax.core.plugins import call_plugin
from hs_jax.core.protocols import Sandbox, Tool, ToolResult
from hs_jax.core.redaction import hide_variables, redact
from hs_jax.core.settings import ToolSettings, split_list


class _Discreet:
    """A user's tool runs on the host, among its secrets, and what it says is shown to the model and stored."""

    def __init__(self, tool: Tool) -> None:
        self.spec, self._tool = tool.spec, tool

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        try:
            result = await self._tool(arguments, sandbox)
        except ToolError as error:
            raise ToolError(redact(str(error))) from error
        if not hasattr(result, "text"):
            raise UserError(f"The tool {self.spec.name} must return hs_jax.ToolResult(text).")
        return dataclasses.replace(result, text=hide_variables(result.text))


def corpus_of(settings: ToolSettings) -> Corpus | None:
    is_path = settings.search and not settings.search.startswith(("http://", "https://"))
    return open_corpus(settings.search) if is_path else None


@functools.cache
def extra_tools(references: str) -> tuple[Tool, ...]:
    return tuple(call_plugin(name, needs=("spec", "__call__")) for name in split_list(references))


def added_tools(settings: ToolSettings, task_tools: Sequence[Tool]) -> tuple[Tool, ...]:
    """What a run and a task offer besides a harness's own tools."""
    return tuple(_Discreet(tool) for tool in (*extra_tools(settings.extra), *task_tools))


def make_tools(settings: ToolSettings, task_tools: Sequence[Tool] = ()) -> list[Tool]:
    corpus = corpus_of(settings)
    tools: list[Tool] = [
        Bash(settings.command_seconds),
        FileEditor(),
        CodeInterpreter(settings.command_seconds),
        WebSearch("" if corpus else settings.search, corpus),
        WebFetch(settings.fetch, corpus),
    ]
    for tool in added_tools(settings, task_tools):
        if tool.spec.name in {other.spec.name for other in tools}:
            raise UserError(f"A tool of tools.extra or of a task takes the name {tool.spec.name}, which is in use.")
        tools.append(tool)
    return tools
