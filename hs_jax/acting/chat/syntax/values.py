"""Gives arguments that were written as bare text the types that their tool declares."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from hs_jax.acting.chat.syntax.reading import is_storable, json_or_text

_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Templates write a scalar with `str`.
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def typed_arguments(written: Mapping[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """A value that fits no declared type is passed on all the same, so that the tool's refusal reaches the model."""
    objects = list(_alternatives([schema], schema))
    return {key: _typed(text, _declared_kinds(key, objects, schema)) for key, text in written.items()}


def _typed(text: str, kinds: set[str]) -> Any:
    """Where a string and another type would both fit, the other wins."""
    value = _PYTHON_WORDS.get(text.strip(), json_or_text(text))
    if isinstance(value, str) and kinds & {"array", "object"}:
        value = _python_or_text(text)
    kind = _kind_of(value)
    fits = "string" not in kinds or kind in kinds or (kind == "integer" and "number" in kinds)
    return value if fits and kind != "string" else text


def _python_or_text(text: str) -> Any:
    """One of Qwen3-Coder's templates writes lists and objects with `str` too. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            value = json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
        return text
    return value if is_storable(value) else text


def _declared_kinds(key: str, objects: list[dict[str, Any]], root: dict[str, Any]) -> set[str]:
    named = [one["properties"][key] for one in objects if key in _as_object(one.get("properties"))]
    kinds: set[str] = set()
    for option in _alternatives(named or [one.get("additionalProperties") for one in objects], root):
        kinds.update(kind.lower() for kind in _as_list(option.get("type")) if isinstance(kind, str))
        kinds.update(
            _kind_of(value) for word in ("enum", "const") if word in option for value in _as_list(option[word])
        )
        kinds.update(["null"] if option.get("nullable") else [])
    return kinds


def _alternatives(schemas: list[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schemas, and all that they combine or refer to. Each comes once, as references may form a circle."""
    pending, seen = list(schemas), set[int]()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += [part for word in ("anyOf", "oneOf", "allOf") for part in _as_list(schema.get(word))]
            pending.append(_referred_to(schema.get("$ref"), root))


def _referred_to(reference: Any, root: dict[str, Any]) -> Any:
    found: Any = root if isinstance(reference, str) and reference.startswith("#/") else None
    for part in str(reference).split("/")[1:]:
        found = _as_object(found).get(part)
    return found


def _kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
