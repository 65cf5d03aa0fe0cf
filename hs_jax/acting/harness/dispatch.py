"""Runs one tool call. Whatever the model got wrong becomes an observation, in the names that it was shown."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jsonschema import Draft202012Validator

from hs_jax.acting.harness.tools.schema import MissingArgumentError
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Sandbox, ShownTool, Tool, ToolResult
from hs_jax.core.trajectory.messages import ToolCall


@dataclasses.dataclass(frozen=True)
class EnclosedTool(ShownTool):
    """A tool whose arguments lie inside one object, named `envelope`, whose schema is `inner`."""

    envelope: str
    inner: dict[str, Any]


def without_aliases(tools: Sequence[Tool]) -> list[ShownTool]:
    return [ShownTool(t.spec, t, {name: name for name in t.spec.parameters.get("properties", {})}) for t in tools]


def call_for(shown: ShownTool, canonical_arguments: dict[str, Any]) -> ToolCall:
    """The call that a model would have to write. The inverse of `with_canonical_form`."""
    aliases = {name: alias for alias, name in shown.canonical_parameters.items()}
    arguments = {aliases.get(name, name): value for name, value in canonical_arguments.items()}
    return ToolCall("", shown.spec.name, {shown.envelope: arguments} if isinstance(shown, EnclosedTool) else arguments)


def with_canonical_form(call: ToolCall, tools: Sequence[ShownTool]) -> ToolCall:
    shown = _find(call, tools)
    if shown is None or shown.tool is None:
        return call
    given = call.named_arguments
    if isinstance(shown, EnclosedTool) and isinstance(given.get(shown.envelope), dict):
        given = given[shown.envelope]
    arguments = {shown.canonical_parameters.get(name, name): value for name, value in given.items()}
    return dataclasses.replace(call, canonical_name=shown.tool.spec.name, canonical_arguments=arguments)


async def run_call(call: ToolCall, tools: Sequence[ShownTool], sandbox: Sandbox, max_chars: int) -> ToolResult:
    try:
        result = await _run(call, tools, sandbox)
    except ToolError as error:
        result = ToolResult(f"Error: {error}", exit_code=1)
    return dataclasses.replace(result, text=shorten(result.text, max_chars))


async def _run(call: ToolCall, tools: Sequence[ShownTool], sandbox: Sandbox) -> ToolResult:
    shown = _find(call, tools)
    if shown is None:
        raise ToolError(f"unknown tool {call.name}. The tools are: {', '.join(t.spec.name for t in tools)}.")
    if not isinstance(call.arguments, dict):
        raise ToolError("the arguments must be a JSON object.")
    names, arguments, schema = shown.canonical_parameters, call.arguments, shown.spec.parameters
    if isinstance(shown, EnclosedTool):
        if list(arguments) != [shown.envelope] or not isinstance(arguments[shown.envelope], dict):
            raise ToolError(f"the only parameter is {shown.envelope}, an object that holds: {', '.join(names)}.")
        arguments, schema = arguments[shown.envelope], shown.inner
    if unknown := [name for name in arguments if name not in names]:
        raise ToolError(f"unknown parameter {unknown[0]}. The parameters are: {', '.join(names)}.")
    # Models often write null for a parameter that they mean to leave out.
    given = {name: value for name, value in arguments.items() if value is not None}
    for problem in Draft202012Validator(schema).iter_errors(given):
        raise ToolError(": ".join([*map(str, problem.path), problem.message]) + ".")
    if shown.tool is None:
        return ToolResult("OK")
    try:
        return await shown.tool({names[name]: value for name, value in given.items()}, sandbox)
    except MissingArgumentError as error:
        alias = next(alias for alias, name in names.items() if name == str(error))
        raise ToolError(f"'{alias}' is required here.") from error


def _find(call: ToolCall, tools: Sequence[ShownTool]) -> ShownTool | None:
    return next((tool for tool in tools if tool.spec.name == call.name), None)


def shorten(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    kept = max_chars // 2
    return f"{text[:kept]}\n[output too long: the middle is left out]\n{text[-kept:]}"
