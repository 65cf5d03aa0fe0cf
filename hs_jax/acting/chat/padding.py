"""Takes out the nulls with which `datasets` and other users of Arrow give every row the keys of all the others.

A null means something only in a call's arguments and in a tool's schema. It stays there unless the row shows padding.
"""

from collections.abc import Sequence
from typing import Any

from hs_jax.acting.chat.openai_format import Json


def is_padded(row: Any) -> bool:
    """It has a null where nobody would write one: as a user's calls, or as a part of a schema."""
    row = _object(row)
    asking = (m for m in _objects(row.get("messages")) if str(m.get("role")).lower() in ("system", "user"))
    schemas = [_function(tool).get("parameters") for tool in _objects(row.get("tools"))]
    return any(message.get("tool_calls", ()) is None for message in asking) or _has_null_keyword(schemas)


def without_nulls(value: Any) -> Any:
    """Except in a call's arguments, and as the default of a parameter that may be null."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key == "arguments" and "name" in value else without_nulls(item)
        for key, item in value.items()
        if item is not None or (key == "default" and _allows_null(value))
    }


def as_declared(arguments: Any, tool: str, tools: Sequence[Json]) -> Any:
    """A null stays only where the tool requires the key. Arrow also makes 1 a float, if another row has 1.5."""
    schemas = [_function(known).get("parameters") for known in tools if _function(known).get("name") == tool]
    return _fitted(arguments, _object(next(iter(schemas), None)))


def _fitted(value: Any, schema: Json) -> Any:
    if isinstance(value, list):
        return [_fitted(item, _object(schema.get("items"))) for item in value]
    if isinstance(value, dict):
        parts, required = _object(schema.get("properties")), schema.get("required")
        kept = (key for key in value if value[key] is not None or (isinstance(required, list) and key in required))
        return {key: _fitted(value[key], _object(parts.get(key))) for key in kept}
    is_whole = isinstance(value, float) and value.is_integer() and "integer" in _types(schema)
    return int(value) if is_whole else value


def _allows_null(schema: Json) -> bool:
    return "null" in _types(schema) or bool(schema.get("nullable"))


def _types(schema: Json) -> str:
    return str([option.get("type") for option in (schema, *_objects(schema.get("anyOf")))])


def _has_null_keyword(schema: Any) -> bool:
    if isinstance(schema, dict):
        keywords = (value for key, value in schema.items() if key not in ("default", "const", "examples"))
        return any(value is None or _has_null_keyword(value) for value in keywords)
    return isinstance(schema, list) and any(map(_has_null_keyword, schema))


def _function(tool: Json) -> Json:
    return _object(tool.get("function")) or tool


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(items: Any) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
