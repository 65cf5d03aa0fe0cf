"""What the model is told of a function: a JSON Schema from its signature, and words from its docstring."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import docstring_parser
import pydantic

from hs_jax.acting.plain.calling import Function, name_of, parameters_of
from hs_jax.core.errors import ToolError, UserError, describe_problems
from hs_jax.core.trajectory.messages import ToolSpec

SANDBOX = "sandbox"  # The one parameter that the model neither sees nor gives.


@dataclass(frozen=True)
class Parameters:
    types: Mapping[str, pydantic.TypeAdapter]
    has_sandbox: bool

    def read(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """From JSON to the annotated types, such as an enum or a dataclass."""
        try:
            return {name: self.types[name].validate_python(value) for name, value in arguments.items()}
        except pydantic.ValidationError as error:
            raise ToolError(f"{describe_problems(error)}.") from error


def describe(function: Function, name: str = "") -> tuple[ToolSpec, Parameters]:
    """`name` stands in for the function's own."""
    name = name or name_of(function)
    if not re.fullmatch(r"[\w-]+", name):
        raise UserError(f"A tool needs a name, and {name} has none. Write it with def.")
    parameters = parameters_of(function)
    has_sandbox = parameters.pop(SANDBOX, None) is not None
    words = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
    described = {parameter.arg_name: parameter.description for parameter in words.params}
    types, properties, definitions = {}, {}, dict[str, Any]()
    for key, parameter in parameters.items():
        types[key], schema = _type_of(parameter, name)
        definitions |= schema.pop("$defs", {})
        # At T2 a parameter is called p1, and only its description says what it is.
        properties[key] = schema | {"description": described.get(key) or schema.get("description") or _in_words(key)}
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    schema = {"type": "object", "properties": properties, "required": required}
    description = (words.description or "").strip() or _in_words(name)
    spec = ToolSpec(name, description, schema | ({"$defs": definitions} if definitions else {}))
    return spec, Parameters(types, has_sandbox)


def _type_of(parameter: inspect.Parameter, tool: str) -> tuple[pydantic.TypeAdapter, dict[str, Any]]:
    try:
        adapter = pydantic.TypeAdapter[Any](Any if parameter.annotation is parameter.empty else parameter.annotation)
        schema = adapter.json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise UserError(
            f"The tool {tool} takes {parameter}, which a model cannot write as JSON. "
            "Use str, int, float, bool, Literal, list, dict or a dataclass."
        ) from error
    has_plain_default = type(parameter.default) in (str, int, float, bool)
    return adapter, schema | ({"default": parameter.default} if has_plain_default else {})


def _in_words(name: str) -> str:
    return name.replace("_", " ")
