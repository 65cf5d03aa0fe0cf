"""Calls a user's function with what its parameters name, and keeps a slow one from holding up other episodes."""

import asyncio
import contextlib
import copy
import functools
import inspect
import threading
import typing
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import pydantic

from hs_jax.core.errors import UserError, did_you_mean, validated

Function = Callable[..., Any]

# What code raises on a reply that it cannot read. A policy can cause these, so they must not spare it a score.
MISREADINGS = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, AssertionError, SyntaxError, RecursionError),
)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_LAX = pydantic.ConfigDict(coerce_numbers_to_str=True)
_SCALARS = {kind: pydantic.TypeAdapter(kind, config=_LAX) for kind in (str, int, float, bool)}


def name_of(function: Function) -> str:
    return getattr(_inner(function), "__name__", type(function).__name__)


def parameters_of(function: Function) -> dict[str, inspect.Parameter]:
    """Those with a name of their own, and their annotations as types where these can be resolved."""
    named = {name: p for name, p in _signature(function).parameters.items() if p.kind not in _VARIADIC}
    with contextlib.suppress(NameError, TypeError):
        if any(isinstance(parameter.annotation, str) for parameter in named.values()):
            source = function.__init__ if isinstance(function, type) else _inner(function)  # type: ignore[misc]
            hints = typing.get_type_hints(source, include_extras=True)
            return {name: p.replace(annotation=hints.get(name, p.annotation)) for name, p in named.items()}
    return named


def arguments_for(function: Function, columns: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """`ours` go before columns of the same name. Columns are copied, so that no rollout changes another's."""
    parameters, offered = parameters_of(function), {**columns, **ours}
    for name, parameter in parameters.items():
        if name not in offered and parameter.default is parameter.empty:
            raise UserError(
                f"{name_of(function)} takes {name}, and the task has no such column.{did_you_mean(name, offered)} "
                f"It can take: {', '.join(offered) or 'nothing'}."
            )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in _signature(function).parameters.values())
    return {
        name: value if name in ours else _cell(value, parameters.get(name), function)
        for name, value in offered.items()
        if takes_all or name in parameters
    }


async def call(function: Function, arguments: Mapping[str, Any]) -> Any:
    """One that is not async gets a thread of its own, which nothing waits for if it never returns."""
    given = dict(arguments)
    in_order = [given.pop(n) for n, p in parameters_of(function).items() if p.kind is p.POSITIONAL_ONLY and n in given]
    if inspect.iscoroutinefunction(function):
        return await function(*in_order, **given)
    outcome = Future[Any]()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function(*in_order, **given))
            except (SystemExit, StopIteration) as error:  # One would end the run, and no future takes the other.
                outcome.set_exception(ValueError(repr(error)).with_traceback(error.__traceback__))
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result


def _signature(function: Function) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise UserError(f"{function!r:.100} is not a function with a signature. Wrap it in a def.") from error


def _inner(function: Function) -> Function:
    return function.func if isinstance(function, functools.partial) else function


def _cell(value: Any, parameter: inspect.Parameter | None, function: Function) -> Any:
    """A CSV file holds only text, and `answer: int` would otherwise never equal a number."""
    if isinstance(value, dict | list | set):
        return copy.deepcopy(value)
    if parameter and value is not None and isinstance(kind := parameter.annotation, type) and kind in _SCALARS:
        if isinstance(value, float) and value.is_integer():  # As pandas stores whole numbers beside a gap.
            value = int(value)
        complaint = f"{name_of(function)} takes {parameter.name} as {kind.__name__}, and it is {value!r:.100}:"
        return validated(_SCALARS[kind].validate_python, value, complaint)
    return value
