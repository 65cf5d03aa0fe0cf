"""The tools that a white-box harness offers."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hs_jax.acting.harness.tools.commands import Bash, CodeInterpreter
from hs_jax.acting.harness.tools.corpus import Corpus, open_corpus
from hs_jax.acting.harness.tools.editor import FileEditor
from hs_jax.acting.harness.tools.fetch import WebFetch
from hs_jax.acting.harness.tools.search import WebSearch
from hs_jax.acting.plain.tools import declared_tools
from hs_jax.core.errors import ToolError, UserError, did_you_mean
from hs_jax.core.protocols import Sandbox, Tool, ToolResult
from hs_jax.core.redaction import hide_variables, redact
from hs_jax.core.settings import ToolSettings, split_list
from hs_jax.core.trajectory.images import Image

WORKSPACE_TOOLS = (Bash.spec.name, FileEditor.spec.name, CodeInterpreter.spec.name)
_BUILT_IN = (*WORKSPACE_TOOLS, WebSearch.spec.name, WebFetch.spec.name)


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
        if not (isinstance(result.images, tuple | list) and all(isinstance(one, Image) for one in result.images)):
            raise UserError(f"The tool {self.spec.name} must give its images as (hs_jax.Image.of(...),).")
        return dataclasses.replace(result, text=hide_variables(result.text))


def corpus_of(settings: ToolSettings) -> Corpus | None:
    is_path = settings.search and not settings.search.startswith(("http://", "https://"))
    return open_corpus(settings.search) if is_path else None


def discreet(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    return tuple(map(_Discreet, tools))


def built_in_names(settings: ToolSettings, has_workspace: bool = True) -> Sequence[str]:
    if settings.builtin == "auto":
        return _BUILT_IN if has_workspace else ()
    names = [] if settings.builtin == "none" else split_list(settings.builtin)
    for name in (name for name in names if name not in _BUILT_IN):
        choices = f"Write auto, none, or some of {','.join(_BUILT_IN)}."
        raise UserError(f"tools.builtin: no built-in tool is named {name}.{did_you_mean(name, _BUILT_IN)} {choices}")
    return names


def make_tools(settings: ToolSettings, task_tools: Sequence[Tool] = (), has_workspace: bool = True) -> list[Tool]:
    corpus, chosen = corpus_of(settings), built_in_names(settings, has_workspace)
    built_in: list[Tool] = [
        Bash(settings.command_seconds),
        FileEditor(),
        CodeInterpreter(settings.command_seconds),
        WebSearch("" if corpus else settings.search, corpus),
        WebFetch(settings.fetch, corpus),
    ]
    tools = [tool for tool in built_in if tool.spec.name in chosen]
    extra = (tool for reference in split_list(settings.extra) for tool in declared_tools(reference))
    for tool in discreet((*extra, *task_tools)):
        if tool.spec.name in {*_BUILT_IN, *(other.spec.name for other in tools)}:
            raise UserError(
                f"A tool of tools.extra or of a task takes the name {tool.spec.name}, which is in use. "
                f"Rename it. These are reserved even where they are not offered: {', '.join(_BUILT_IN)}."
            )
        tools.append(tool)
    return tools
