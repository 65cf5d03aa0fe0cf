"""The file tool: read, write and edit."""

from collections.abc import Mapping
from typing import Any

from hs_jax.acting.harness.tools.schema import STRING, MissingArgumentError, bare_spec
from hs_jax.acting.sandbox.files import list_directory, read_file, write_file
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Sandbox, ToolResult

_LINE = {"type": "integer", "minimum": 1}
_NEEDS = {"read": (), "write": ("content",), "edit": ("old_text", "new_text")}


class FileEditor:
    spec = bare_spec(
        "file_editor",
        required={"action": {"type": "string", "enum": list(_NEEDS)}, "path": STRING},
        optional={"content": STRING, "old_text": STRING, "new_text": STRING, "start_line": _LINE, "end_line": _LINE},
    )

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        action, path = arguments["action"], arguments["path"]
        for name in _NEEDS[action]:
            if name not in arguments:
                raise MissingArgumentError(name)
        if action == "read":
            return ToolResult(await _read(sandbox, path, arguments.get("start_line"), arguments.get("end_line")))
        if action == "write":
            await write_file(sandbox, path, arguments["content"].encode())
            return ToolResult(f"Wrote {path}")
        content = await read_file(sandbox, path)
        await write_file(sandbox, path, _replace_once(content, arguments["old_text"], arguments["new_text"]))
        return ToolResult(f"Edited {path}")


async def _read(sandbox: Sandbox, path: str, first: float | None, last: float | None) -> str:
    try:
        content = await read_file(sandbox, path)
    except ToolError:
        if (listing := await list_directory(sandbox, path)) is None:
            raise
        return listing.rstrip("\n") or "[empty directory]"
    if not content:
        return "[empty file]"
    lines = content.splitlines(keepends=True)
    if not (wanted := lines[int(first or 1) - 1 : int(last or len(lines))]):
        raise ToolError(f"That range is empty. {path} has {len(lines)} lines.")
    return b"".join(wanted).decode(errors="replace").removesuffix("\n")


def _replace_once(content: bytes, old_text: str, new_text: str) -> bytes:
    """Works on bytes, so the rest of the file is kept exactly, whatever its encoding."""
    old, new = old_text.encode(), new_text.encode()
    if old not in content and b"\r\n" in content:  # Models write \n whatever the file has.
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
    if not old or old not in content:
        raise ToolError("The passage to replace is not in the file. Copy it exactly.")
    if (count := content.count(old)) > 1:
        raise ToolError(f"The passage to replace occurs {count} times. Include more of the text around it.")
    return content.replace(old, new)
