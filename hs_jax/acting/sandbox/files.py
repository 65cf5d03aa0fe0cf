"""File operations as ordinary commands inside a sandbox.

The host never opens a path that the model chose, so no path or symlink can lead out.
"""

import io
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import CommandResult, File, Sandbox

MAX_FILE_BYTES = 2 << 20
MAX_CHANGES = 1000
MAX_COPIED_BYTES = 512 << 20
_CHUNK_BYTES = 7 << 20  # Within what a command's output may hold.
_SECONDS = 30

_READ = """
if [ -d "$1" ]; then echo "$1 is a directory" >&2; exit 1; fi
if [ ! -f "$1" ]; then echo "no such file: $1" >&2; exit 1; fi
exec head -c "$2" < "$1"
"""
_WRITE = """
if [ -e "$1" ] && [ ! -f "$1" ]; then echo "$1 is not a regular file" >&2; exit 1; fi
case $1 in ?*/*) [ -d "${1%/*}" ] || mkdir -p -- "${1%/*}" || exit 1;; esac
exec cat > "$1"
"""
_LIST = """
[ -d "$1" ] || exit 1
cd -- "$1" && find . -mindepth 1 -maxdepth 2 \\( -type d -printf '%P/\\n' -o -printf '%P\\n' \\) | sort
"""
# The agent may have left anything at these paths: a symlink, or a folder without permissions.
_REPLACE = """
chmod u+rwx .
for path do
  if [ -L "$path" ]; then rm -f -- "$path" || exit 1
  elif [ -e "$path" ]; then chmod -R u+rwx -- "$path"; rm -rf -- "$path" || exit 1; fi
done
"""
_UNPACK = "tar -x --no-same-owner --warning=no-timestamp || exit 1"
# Most agents leave no link and nothing closed, and then no Python need start.
_TIDY = f"""
odd=$(find . /root /tmp /dev/shm -xdev \\( -type l -o ! -readable -o -type d ! -executable \\) -print -quit)
[ -z "$odd" ] || exec python3 -I -S -c {shlex.quote(Path(__file__).with_name("tidy.py").read_text())} "$@"
"""


def is_folder(file: File) -> bool:
    return file.path.endswith("/")


async def read_file(sandbox: Sandbox, path: str) -> bytes:
    content = _checked(await _shell(sandbox, _READ, path, str(MAX_FILE_BYTES + 1)))
    if len(content) > MAX_FILE_BYTES:
        raise ToolError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB. Use a shell command on it.")
    return content


async def write_file(sandbox: Sandbox, path: str, content: bytes) -> None:
    _checked(await _shell(sandbox, _WRITE, path, stdin=content))


async def list_directory(sandbox: Sandbox, path: str) -> str | None:
    """Two levels of a directory, or None if `path` is not one."""
    result = await _shell(sandbox, _LIST, path)
    return result.stdout.decode(errors="replace") if result.exit_code == 0 else None


async def put_files(sandbox: Sandbox, files: Sequence[File], replacing: Sequence[str] = ()) -> None:
    """Copies `files` into the workspace, after deleting whatever is at the paths in `replacing`, or links to it."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for file in files:
            entry = tarfile.TarInfo(file.path)
            entry.size, entry.mtime = len(file.content), int(file.modified)
            entry.type = tarfile.DIRTYPE if is_folder(file) else tarfile.REGTYPE
            entry.mode = 0o755 if file.executable or is_folder(file) else 0o644
            tar.addfile(entry, io.BytesIO(file.content))
    script = _REPLACE + _UNPACK + _TIDY if replacing else _UNPACK
    _checked(await _shell(sandbox, script, *replacing, stdin=archive.getvalue()))


async def copy_workspace(source: Sandbox, target: Sandbox) -> None:
    """Without what tar cannot make again: sockets, and paths that are too long. Nothing may be writing to `source`."""
    script, archive = 'tar -c --sparse . | tail -c "+$1" | head -c "$2"', bytearray()
    while chunk := _checked(await _shell(source, script, str(len(archive) + 1), str(_CHUNK_BYTES))):
        archive += chunk
        if len(archive) > MAX_COPIED_BYTES:
            raise ToolError(f"The workspace holds over {MAX_COPIED_BYTES >> 20} MB, which is too much to copy.")
    await _shell(target, _UNPACK, stdin=bytes(archive))


async def make_readable(sandbox: Sandbox) -> None:
    """As far as it can be done. What is still closed after that is for the grader to find."""
    await _shell(sandbox, _TIDY)


async def snapshot(sandbox: Sandbox) -> dict[str, str]:
    """A stamp for each file in the workspace, which changes when the file does."""
    result = await sandbox.run(
        ["find", ".", "-xdev", "!", "-type", "d", "-printf", r"%s:%m:%T@ %P\0"], seconds=_SECONDS
    )
    entries = (entry.partition(" ") for entry in result.stdout.decode(errors="replace").split("\0") if entry)
    return {path: stamp for stamp, _, path in entries}


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    paths = sorted(path for path in {*before, *after} if before.get(path) != after.get(path))
    return {
        path: "added" if path not in before else "modified" if path in after else "deleted"
        for path in paths[:MAX_CHANGES]
    }


async def _shell(sandbox: Sandbox, script: str, *arguments: str, stdin: bytes = b"") -> CommandResult:
    return await sandbox.run(["sh", "-c", script, "sh", *arguments], seconds=_SECONDS, stdin=stdin)


def _checked(result: CommandResult) -> bytes:
    if result.exit_code != 0:
        raise ToolError(result.stderr.decode(errors="replace").strip() or "The file operation timed out.")
    return result.stdout
