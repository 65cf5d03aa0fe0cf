"""A task's tools over the Model Context Protocol: its HTTP transport, without sessions or streams."""

from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from hs_jax.acting.proxy.wire import Json
from hs_jax.core.protocols import ToolResult
from hs_jax.core.trajectory.messages import ToolCall, ToolSpec

_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_INVALID_REQUEST, _UNKNOWN_METHOD = -32600, -32601


class Toolbox(NamedTuple):
    specs: Sequence[ToolSpec]
    run: Callable[[ToolCall], Awaitable[ToolResult]]


async def answer_mcp(request: Any, toolbox: Toolbox, structured: bool) -> Json | None:
    """None for a notification, which gets no answer. With `structured` a result also comes as an object."""
    if not isinstance(request, dict) or not isinstance(params := request.get("params") or {}, dict):
        return _error(None, _INVALID_REQUEST, "Send one JSON-RPC request.")
    if "id" not in request:
        return None
    result: Json
    match request.get("method"):
        case "initialize":
            asked = params.get("protocolVersion")
            result = {
                "protocolVersion": asked if asked in _VERSIONS else _VERSIONS[0],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "task", "version": version("hs-jax")},
            }
        case "ping":
            result = {}
        case "tools/list":
            specs = toolbox.specs
            result = {
                "tools": [{"name": s.name, "description": s.description, "inputSchema": s.parameters} for s in specs]
            }
        case "tools/call":
            outcome = await toolbox.run(ToolCall("", str(params.get("name")), params.get("arguments") or {}))
            images = [{"type": "image", "data": image.data, "mimeType": image.media_type} for image in outcome.images]
            result = {"content": [{"type": "text", "text": outcome.text}, *images], "isError": outcome.exit_code != 0}
            result |= {"structuredContent": {"result": outcome.text}} if structured and not images else {}
        case method:
            return _error(request["id"], _UNKNOWN_METHOD, f"There is no method {method}.")
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def _error(request_id: Any, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
