"""Tools from what a user names: a function, an environment whose methods are tools, or a maker of a `Tool`."""

import functools
import inspect
import math
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pydantic_core

from hs_jax.acting.plain.calling import Function, arguments_for, call, parameters_of
from hs_jax.acting.plain.schema import SANDBOX, Parameters, describe
from hs_jax.acting.sandbox.stopwatch import Stopwatch
from hs_jax.core.errors import SandboxError, ToolError, UserError
from hs_jax.core.plugins import call_plugin, describe_failure, load_plugin
from hs_jax.core.protocols import LimitReachedError, Sandbox, Tool, ToolResult
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import ToolSpec

_NOT_TOOLS = ("reset", "get_reward")  # As in TRL's environments.
_RESULTS = ("str", "int", "float", "bool", "list", "dict", "None", "ToolResult", "Image")


@dataclass
class FunctionTool:
    spec: ToolSpec
    parameters: Parameters
    function: Function  # For a method, its class, until a rollout has an instance.
    seconds: float = math.inf
    exceptions: list[str] = field(default_factory=list)  # For the user, each with its line.

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        """The model chose the arguments, so it is told of an exception, and the episode goes on to its score."""
        given = self.parameters.read(arguments) | ({SANDBOX: sandbox} if self.parameters.has_sandbox else {})
        try:
            async with Stopwatch(self.seconds).running() as timeout:
                return _as_result(await call(self.function, given))
        except (ToolError, UserError, SandboxError, LimitReachedError):
            raise
        except Exception as error:
            if timeout.expired():
                raise ToolError(f"the call was stopped after {self.seconds:g} seconds.") from error
            self.exceptions.append(f"The tool {self.spec.name} raised {describe_failure(error)}")
            raise ToolError(f"{type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Toolkit:
    """One rollout's, with new instances of all classes."""

    tools: tuple[Tool, ...]
    state: Any  # The environment, or else the first `Tool`.
    opening: str  # What the environment's `reset` returned.
    close: Function | None  # The environment's, for when the rollout has been graded.


def as_tool(given: Tool | Function) -> Tool:
    """For one of a `Task`'s tools."""
    return typing.cast(Tool, given) if hasattr(given, "spec") else FunctionTool(*describe(given), given)


@functools.cache
def declared_tools(reference: str) -> tuple[Tool, ...]:
    """To be shown, and not called: `fresh_toolkit` makes those of a rollout."""
    plugin = load_plugin(reference)
    if not callable(plugin) or (hasattr(plugin, "spec") and not isinstance(plugin, type)):
        raise UserError(f"{reference} must be a function or a class, so that each rollout can have its own.")
    if _makes_a_tool(reference, plugin):
        return (call_plugin(reference, needs=("spec", "__call__")),)
    if not isinstance(plugin, type):
        if inspect.ismethod(plugin) and not isinstance(plugin.__self__, type):
            warn(f"All rollouts share the object behind {reference}. If a call changes it, name its class instead.")
        return (FunctionTool(*describe(plugin, reference.rpartition(":")[2]), plugin),)
    if not (methods := _public_methods(plugin)):
        raise UserError(f"{reference} has no spec, and no public method to offer as a tool. See docs/extending.md.")
    for name in (name for name, value in vars(plugin).items() if type(value) in (list, dict, set) and not value):
        if not name.startswith("__"):
            warn(f"All rollouts share {plugin.__name__}.{name}, since it belongs to the class. Set it in __init__.")
    return tuple(FunctionTool(*describe(method, name), plugin) for name, method in methods.items())


def environment_among(references: Sequence[str]) -> type | None:
    firsts = {reference: declared_tools(reference)[0] for reference in references}
    found = [r for r, tool in firsts.items() if isinstance(tool, FunctionTool) and isinstance(tool.function, type)]
    if len(found) > 1:
        raise UserError(f"A task can have one environment, and {found[0]} and {found[1]} are two. Join them.")
    return load_plugin(found[0]) if found else None


def makers_of(environment: type) -> list[Function]:
    """What is called, with the columns that it names, before a rollout."""
    return [environment, *([_bound(environment, "reset")] if hasattr(environment, "reset") else [])]


async def fresh_toolkit(references: Sequence[str], columns: Mapping[str, Any], seed: int) -> Toolkit:
    state: Any = None
    opening, tools = None, list[Tool]()
    if kind := environment_among(references):
        offered = {"seed": seed, **columns}
        state = await call(kind, arguments_for(kind, offered, {}))
        opening = await call(state.reset, arguments_for(state.reset, offered, {})) if hasattr(kind, "reset") else None
    for reference in references:
        for tool in declared_tools(reference):
            if isinstance(tool, FunctionTool):
                function = getattr(state, tool.spec.name) if tool.function is kind else tool.function
                tools.append(replace(tool, function=function))
            else:
                tools.append(await call(call_plugin, {"reference": reference}))
                state = tools[-1] if state is None else state
    close = state.close if kind and _cleans_up(kind) else None
    return Toolkit(tuple(tools), state, opening if isinstance(opening, str) else "", close)


def _makes_a_tool(reference: str, plugin: Function) -> bool:
    """Only a call tells a maker from a tool, if it needs no argument and does not say that it returns a result."""
    if isinstance(plugin, type):
        return getattr(plugin, "spec", None) is not None or "__call__" in dir(plugin)
    needs_arguments = any(parameter.default is parameter.empty for parameter in parameters_of(plugin).values())
    returns = inspect.signature(plugin).return_annotation
    is_a_result = getattr(returns, "__name__", str(returns)).partition("[")[0].rpartition(".")[2] in _RESULTS
    is_a_tool = needs_arguments or is_a_result or inspect.iscoroutinefunction(plugin)
    try:
        return not is_a_tool and hasattr(call_plugin(reference), "spec")
    except UserError:
        if not parameters_of(plugin):
            raise
        return False  # It wanted one of its optional arguments.


def _public_methods(kind: type) -> dict[str, Function]:
    """In the order of their definition. Those that a library's base class brings along are no tools."""
    classes = [base for base in reversed(kind.__mro__) if not base.__module__.startswith("pydantic")]
    names = [name for base in classes for name in vars(base) if not name.startswith("_") and name not in _NOT_TOOLS]
    is_method = {name: inspect.isfunction(found := getattr(kind, name)) or inspect.ismethod(found) for name in names}
    is_method["close"] = is_method.get("close", False) and not _cleans_up(kind)
    return {name: _bound(kind, name) for name in is_method if is_method[name]}


def _cleans_up(kind: type) -> bool:
    """A `close` that takes something, such as a ticket, is a tool."""
    return callable(getattr(kind, "close", None)) and not parameters_of(_bound(kind, "close"))


def _bound(kind: type, name: str) -> Function:
    """With the signature that it has on an instance."""
    takes_self = inspect.isfunction(inspect.getattr_static(kind, name))
    return functools.partial(getattr(kind, name), None) if takes_self else getattr(kind, name)


def _as_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if images := [item if isinstance(item, Image) else Image.of(item) for item in items if _is_image(item)]:
        return ToolResult("\n".join(_as_result(item).text for item in items if not _is_image(item)), images=(*images,))
    if value is None or isinstance(value, str):
        return ToolResult("OK" if value is None else value)
    return ToolResult(pydantic_core.to_json(value, fallback=_as_json).decode())


def _is_image(value: Any) -> bool:
    return isinstance(value, Image) or type(value).__module__.startswith("PIL.")


def _as_json(value: Any) -> Any:
    """NumPy's numbers and arrays know their own."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
