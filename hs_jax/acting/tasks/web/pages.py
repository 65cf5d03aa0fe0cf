"""A user's own pages. A folder with a `page.toml` is a task, and all its other files are the site."""

import hashlib
import json
from pathlib import Path
from typing import Annotated

import pydantic

from hs_jax.acting.browser.site import Page
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.acting.tasks.web.suite import page_task
from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import files_under, is_stray
from hs_jax.core.files.toml_tables import Table, read_toml
from hs_jax.core.protocols import Task
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import TaskSettings

CONFIG = "page.toml"
_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_Pixels = Annotated[int, pydantic.Field(ge=100, le=4096)]


class _Config(Table):
    prompt: _Text
    check: _Text
    ended: _Text = "false"
    start: _Text = "index.html"
    width: _Pixels = 1280
    height: _Pixels = 720
    any_scripts: bool = False


class Pages(TaskSuite):
    needs_extras = False

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        self._root = root = (path.parent if path.name == CONFIG else path).resolve()
        self._folders = {folder.name: folder for folder in _task_folders(root)}
        self.name, self._sites = root.name, dict[str, tuple[_Config, dict[str, Path], str]]()
        if root.is_dir() and root not in self._folders.values():
            others = (one for one in sorted(root.glob("[!.]*/")) if one.is_dir() and one.name not in self._folders)
            self.unread = [folder for folder in others if not is_stray(folder)]

    @staticmethod
    def is_at(path: Path) -> bool:
        return path.name == CONFIG or bool(_task_folders(path))

    def ids(self) -> list[str]:
        return list(self._folders)

    def load(self, task_id: str, backstage: Backstage) -> Task:
        if task_id not in self._sites:
            self._sites[task_id] = _read_site(self._folders[task_id])
        config, files, digest = self._sites[task_id]
        given = config.model_dump(exclude={"prompt"})
        page = Page(files=files, seed=derive_seed(task_id), instruction=json.dumps(config.prompt), **given)
        return page_task(task_id, config.prompt, page, backstage, {"site": digest})

    def inputs(self) -> list[Path]:
        return [self._root]


def _task_folders(root: Path) -> list[Path]:
    return [root] if (root / CONFIG).is_file() else sorted(file.parent for file in root.glob(f"[!.]*/{CONFIG}"))


def _read_site(folder: Path) -> tuple[_Config, dict[str, Path], str]:
    """Its config, the files that are served, and a digest of both."""
    config = validated(_Config.model_validate, read_toml(folder / CONFIG), f"{folder / CONFIG}:")
    files = {path.relative_to(folder).as_posix(): path for path in files_under(folder)}
    files = {name: path for name, path in files.items() if name != CONFIG and "/." not in f"/{name}"}
    digest = hashlib.sha256(ascii(config).encode())
    for name, path in files.items():
        if not (path.is_file() and path.resolve().is_relative_to(folder.resolve())):
            raise UserError(f"{path} is no plain file of its task. Put a copy in its place.")
        digest.update(ascii(name).encode() + hashlib.sha256(path.read_bytes()).digest())
    if config.start.partition("?")[0].partition("#")[0] not in files:
        raise UserError(f"{folder} has no {config.start}. Name the first page as `start` in {CONFIG}.")
    return config, files, digest.hexdigest()
