"""Gathers what an agent made, for a judge. The host carries the bytes; only a sandbox parses them."""

import json
import posixpath
from collections.abc import Callable, Sequence

from hs_jax.acting.sandbox.files import put_files
from hs_jax.acting.tasks.backstage import Backstage, Workshop, program
from hs_jax.core.errors import SandboxError
from hs_jax.core.protocols import File, LimitReachedError, Sandbox

MAX_FILES, MAX_BYTES, MAX_IMAGES = 500, 64 << 20, 8
_CHUNK_BYTES = 4 << 20  # Half of what a command's output may hold.
_SECONDS = 60


async def copy_out(sandbox: Sandbox, folder: str, is_wanted: Callable[[str], bool] = bool) -> list[File]:
    """The regular files under `folder`, in order, as far as the limits allow."""
    listing = await sandbox.run(["find", "-H", folder, "-xtype", "f", "-printf", r"%P\0"], seconds=_SECONDS)
    names = listing.stdout.decode(errors="surrogateescape").split("\0")  # So a name that is not UTF-8 can be opened.
    paths = sorted(path for path in names if path and is_wanted(path))
    files, room = [], MAX_BYTES
    for path in paths[:MAX_FILES]:
        if (content := await read_start(sandbox, posixpath.join(folder, path), room)) is not None:
            files.append(File(path, content))
            room -= len(content)
    return files


async def read_start(sandbox: Sandbox, path: str, limit: int) -> bytes | None:
    """None if it is no regular file that can be read."""
    script = '[ -f "$1" ] && [ -r "$1" ] && tail -c "+$2" < "$1" | head -c "$3"'
    content = b""
    while (wanted := min(_CHUNK_BYTES, limit - len(content))) > 0:
        result = await sandbox.run(
            ["sh", "-c", script, "sh", path, f"{len(content) + 1}", f"{wanted}"], seconds=_SECONDS
        )
        if result.exit_code != 0:
            return None
        content += result.stdout
        if len(result.stdout) < wanted:
            break
    return content


async def read_documents(files: Sequence[File], backstage: Backstage) -> tuple[dict[str, str], list[str]]:
    """The text of each file by its path, and the first few distinct images in them, as data URLs."""
    workshop = await backstage.open_workshop()
    await put_files(workshop.sandbox, files)
    read = {file.path: await _read_document(workshop, file.path) for file in files}
    images = dict.fromkeys(image for _, found in read.values() for image in found)
    return {path: text for path, (text, _) in read.items()}, list(images)[:MAX_IMAGES]


async def _read_document(workshop: Workshop, path: str) -> tuple[str, list[str]]:
    """A process for each file, so that one which hangs or exhausts its reader costs only itself."""
    try:
        result = await workshop.run(program("read_document"), f"{workshop.sandbox.workspace}/{path}", seconds=_SECONDS)
        read = json.loads(result.stdout)
    except (LimitReachedError, ValueError):
        await workshop.sandbox.stop_processes()
        return "[This file could not be read within the limits on time and memory.]", []
    if "lacking" in read:  # A worker may lack what the driver has, and that must not read as a low score.
        raise SandboxError(f"A document reader does not load: {read['lacking']}. In a clone: pip install '.[suites]'")
    return read["text"], read["images"]
