"""Perturbations of the workspace. They really change it, tell the model so, and are undone before it is graded."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from hs_jax.acting.harness.perturbed.scene import Arguments, Scene
from hs_jax.acting.harness.tools.catalog import WORKSPACE_TOOLS
from hs_jax.core.errors import SandboxError, ToolError
from hs_jax.core.protocols import CommandResult, Sandbox, Tool, ToolResult
from hs_jax.core.seeds import derive_seed

WAS_STALE = (
    "[{path} was out of date during this call, and has now been replaced by its current version. "
    "Whatever the call read from it or changed in it no longer holds.]"
)
HAS_MOVED = (
    "[The workspace has moved from {old} to {new}, and only what is in the new place is kept. "
    "Calls still start in the old place.]"
)

_LIST = 'cd "$1" && find . -type f -size +0 -printf "%P\\0"'
# The first lines of a file stand for an earlier version of it. Renaming keeps its mode and its time.
_AGE = """
[ -f "$1" ] && [ ! -L "$1" ] && mv -T -- "$1" "$2" || exit 1
head -n $(($(wc -l < "$2") * $3 / 100)) -- "$2" > "$1"
chmod --reference="$2" -- "$1"
exit 0
"""
_REFRESH = '[ -e "$2" ] || exit 0; mkdir -p -- "${1%/*}"; rm -rf -- "$1"; mv -T -- "$2" "$1"'
# Entry by entry, since the workspace itself may be a mount point. A folder must be writable to get a new parent.
_CARRY = r"""
carry() {
  find "$1" -mindepth 1 -maxdepth 1 -type d ! -perm -u+w \
    -exec sh -c 'chmod u+w "$1" && mv -nt "$0" "$1" && chmod u-w "$0/${1##*/}"' "$2" {} \;
  find "$1" -mindepth 1 -maxdepth 1 -exec mv -nt "$2" -- {} +
}
"""
# A link may remain from an earlier prompt of the task.
_MOVE = _CARRY + 'rm -rf -- "$2" && mkdir -p -- "$2" && carry "$1" "$2" && echo "$3" > "$1/MOVED.txt"'
# The old place is emptied only after a whole move ($3): until then it holds files that are nowhere else.
# The link keeps whatever the agent made work, if that holds the new path.
_PUT_BACK = """
[ -d "$2" ] && [ ! -L "$2" ] || exit 0
[ -d "$1" ] && [ ! -L "$1" ] || { rm -f -- "$1"; mkdir -p -- "$1"; }
if [ "$3" ]; then chmod -R u+rwX -- "$1"; find "$1" -mindepth 1 -delete; fi
chmod u+rwx -- "$2"
carry "$2" "$1"
rmdir -- "$2" && ln -s -- "$1" "$2"
"""


@dataclass
class Stale:
    """For one call that names it, one of the task's files is an older version."""

    scene: Scene
    unread: list[str] | None = None

    async def __call__(self, tool: Tool, arguments: Arguments, sandbox: Sandbox) -> ToolResult:
        scene = self.scene
        if self.unread is None:
            listing = await scene.run((_LIST, scene.workspace))
            self.unread = sorted(filter(None, listing.stdout.decode(errors="replace").split("\0")))
        text = "\n".join(map(str, arguments.values())) if tool.spec.name in WORKSPACE_TOOLS else ""
        named = [path for path in self.unread if _names(text, path)]
        named = named or [path for path in self.unread if _names(text, posixpath.basename(path))]
        self.unread = [path for path in self.unread if path not in named]
        if not named or not (random := scene.strikes("stale")):
            return await tool(arguments, sandbox)

        path = random.choice(named)
        paths = f"{scene.workspace}/{path}", f"{_beside(scene.workspace)}/.sync-{random.getrandbits(24):06x}"
        scene.undo.append((_REFRESH, *paths))
        if (await scene.run((_AGE, *paths, str(random.randint(20, 70))))).exit_code == 0:
            scene.notices.append(WAS_STALE.format(path=path))
        try:
            result = await tool(arguments, sandbox)
        except ToolError:  # Any other error ends the episode, which runs what is left in `undo`.
            await scene.undo_last()
            raise
        await scene.undo_last()
        return result


@dataclass
class Moved:
    scene: Scene
    is_due: bool = True

    async def __call__(self, tool: Tool, arguments: Arguments, sandbox: Sandbox) -> ToolResult:
        scene = self.scene
        if self.is_due:
            self.is_due = False
            await self._move(sandbox.workspace)
        # The model cannot tell a task's own tool where to look, so that one follows the workspace.
        follows = tool.spec.name not in WORKSPACE_TOOLS
        return await tool(arguments, cast(Sandbox, _Elsewhere(sandbox, scene.workspace)) if follows else sandbox)

    async def _move(self, old: str) -> None:
        scene = self.scene
        new = f"{_beside(old)}/project-{derive_seed(scene.seed, 'moved') % 16**4:04x}"
        notice = HAS_MOVED.format(old=old, new=new)
        scene.undo.append((_CARRY + _PUT_BACK, old, new))
        moving = await scene.run((_MOVE, old, new, notice))
        if moving.exit_code == 0:
            scene.undo[-1] += ("whole",)
            scene.workspace = new
            scene.notices.append(notice)
        elif scene.untouched:
            raise SandboxError(f"+moved could not move {old}: {moving.stderr.decode(errors='replace')[-500:]}")
        else:  # The policy may be the cause, so the episode goes on and is scored.
            await scene.undo_last()


@dataclass
class _Elsewhere:
    sandbox: Sandbox
    workspace: str

    async def run(self, argv: Sequence[str], *, cwd: str | None = None, **options: Any) -> CommandResult:
        return await self.sandbox.run(argv, cwd=cwd or self.workspace, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sandbox, name)


def _beside(workspace: str) -> str:
    """A folder outside the workspace, and if possible on its disk, where moving a file takes no room."""
    return "/root" if workspace.startswith("/root/") or workspace == "/tmp" else "/tmp"


def _names(text: str, path: str) -> bool:
    return path in text and bool(re.search(rf"(?<![\w.-]){re.escape(path)}(?![\w.-])", text))
