"""The tools that every white-box harness offers."""

import functools
from collections.abc import Sequence

from hs_jax.errors import UserError
from hs_jax.harness.tools.commands import Bash, CodeInterpreter
from hs_jax.harness.tools.corpus import Corpus, open_corpus
from hs_jax.harness.tools.editor import FileEditor
from hs_jax.harness.tools.fetch import WebFetch
from hs_jax.harness.tools.search import WebSearch
from hs_jax.plugins import call_plugin
from hs_jax.protocols import Tool
from hs_jax.settings import ToolSettings, split_list


def corpus_of(settings: ToolSettings) -> Corpus | None:
    is_path = settings.search and not settings.search.startswith(("http://", "https://"))
    return open_corpus(settings.search) if is_path else None


@functools.cache
def extra_tools(references: str) -> tuple[Tool, ...]:
    return tuple(call_plugin(reference, needs=("spec", "__call__")) for reference in split_list(references))


def make_tools(settings: ToolSettings, task_tools: Sequence[Tool] = ()) -> list[Tool]:
    corpus = corpus_of(settings)
    tools: list[Tool] = [
        Bash(settings.command_seconds),
        FileEditor(),
        CodeInterpreter(settings.command_seconds),
        WebSearch("" if corpus else settings.search, corpus),
        WebFetch(settings.fetch, corpus),
    ]
    for tool in (*extra_tools(settings.extra), *task_tools):
        if tool.spec.name in {other.spec.name for other in tools}:
            raise UserError(f"A tool of tools.extra or of a task takes the name {tool.spec.name}, which is in use.")
        tools.append(tool)
    return tools
