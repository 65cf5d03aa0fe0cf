"""Takes out the nulls with which `datasets` and other users of Arrow give every row the keys of all the others.

A null means something only in a call's arguments and in a tool's schema. It stays there unless the row shows padding.
"""

from typing import Any


def without_padding(row: Any) -> Any:
    """Anything that is no chat is left for the reader to refuse."""
    if not isinstance(row, dict):
        return row
    messages, tools = _objects(row.get("messages")), _objects(row.get("tools"))
    if not (_has_null_keyword(tools) or any(_is_padded(message) for message in messages)):
        return _present(row | ({"messages": _each(row["messages"], _present)} if messages else {}))
    tools = _objects(_stripped(tools, {}))
    schemas = {str(_function(tool).get("name")): _function(tool).get("parameters") for tool in tools}

    def call_without_padding(call: dict[str, Any]) -> Any:
        arguments = {"properties": {"arguments": schemas.get(str(_function(call).get("name")))}}
        return _stripped(call, {"properties": {"function": arguments} | arguments["properties"]})

    def message_without_padding(message: dict[str, Any]) -> Any:
        return _stripped(message, {}) | _present({"tool_calls": _each(message.get("tool_calls"), call_without_padding)})

    return _stripped(row, {}) | _present({"messages": _each(row.get("messages"), message_without_padding)})


def _stripped(value: Any, schema: Any) -> Any:
    """A null stays where `schema` requires or allows it. Arrow also makes 1 a float, if another row has 1.5."""
    schema = _object(schema)
    if isinstance(value, list):
        return [_stripped(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        parts, required = _object(schema.get("properties")), schema.get("required")
        return {
            key: _stripped(item, parts.get(key))
            for key, item in value.items()
            if item is not None or _allows_null(parts.get(key)) or (isinstance(required, list) and key in required)
        }
    return int(value) if isinstance(value, float) and schema.get("type") == "integer" and value.is_integer() else value


def _allows_null(schema: Any) -> bool:
    schema = _object(schema)
    options = _objects(schema.get("anyOf"))
    return "null" in str(schema.get("type")) or bool(schema.get("nullable")) or any(map(_allows_null, options))


def _is_padded(message: dict[str, Any]) -> bool:
    return str(message.get("role")).lower() in ("system", "user") and message.get("tool_calls", ()) is None


def _has_null_keyword(schema: Any) -> bool:
    if isinstance(schema, dict):
        keywords = (value for key, value in schema.items() if key not in ("default", "const", "examples"))
        return any(value is None or _has_null_keyword(value) for value in keywords)
    return isinstance(schema, list) and any(map(_has_null_keyword, schema))


def _function(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    return _object(call_or_tool.get("function")) or call_or_tool


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _each(items: Any, change: Any) -> Any:
    return [change(item) if isinstance(item, dict) else item for item in items] if isinstance(items, list) else items
