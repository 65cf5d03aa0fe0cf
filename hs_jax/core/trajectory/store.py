"""Episodes on disk: JSON Lines, one episode a line, each with its format version."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pydantic

from hs_jax.core.errors import UserError, describe_problems
from hs_jax.core.files.bucket import BucketPath, is_url
from hs_jax.core.files.logs import is_torn, write_whole
from hs_jax.core.files.text import Readable, read_jsonl, user_path
from hs_jax.core.trajectory.episode import Episode

FORMAT_VERSION = 1
EPISODE_LOG = "episodes.jsonl"  # The one file in episodes/ of an evaluation or a server, which append to it.
_EPISODE_FILES = "[!.]*.jsonl"
_LINE_START = b'{"format_version":'
_EPISODE = pydantic.TypeAdapter(Episode)


@dataclass(frozen=True)
class _WithoutTornLine:
    file: Path

    def __str__(self) -> str:
        return str(self.file)

    def read_bytes(self) -> bytes:
        data = self.file.read_bytes()
        end = data.rfind(b"\n") + 1
        return data[:end] if is_torn(data[end:]) else data


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    write_whole(path, map(episode_line, episodes))


def read_episodes(path: str | os.PathLike[str]) -> Iterator[Episode]:
    """The episodes of a workdir, of a folder of episode files, or of one such file, in order."""
    for file in episode_files_at(path):
        for line, row in read_jsonl(file):
            yield episode_from_json(row, f"{file}, line {line}")


def episode_files_at(location: str | os.PathLike[str]) -> Sequence[Readable]:
    """`location` is a local path or a gs:// URL."""
    if not is_url(location):
        return [_WithoutTornLine(file) if _may_be_torn(file) else file for file in episode_files(user_path(location))]
    path = BucketPath.parse(location)
    files, folders = path.listing()
    if not (files or folders):
        return [path]
    if "episodes" in folders:
        path /= "episodes"
        files, _ = path.listing()
    return [path / name for name in sorted(files) if fnmatchcase(name, _EPISODE_FILES)]


def episode_files(path: Path) -> list[Path]:
    if (path / "episodes").is_dir():
        path /= "episodes"
    return sorted(path.glob(_EPISODE_FILES)) if path.is_dir() else [path]


def _may_be_torn(path: Path) -> bool:
    """By a crash, or as it is still being written. In a file that is not ours, half a line stays an error."""
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        return False  # A pipe can be read only once.
    with contextlib.suppress(OSError), path.open("rb") as file:  # The reader explains it.
        start = file.read(len(_LINE_START))
        file.seek(-1, os.SEEK_END)
        return _LINE_START.startswith(start) and file.read() != b"\n"
    return False


def episode_line(episode: Episode) -> str:
    # The reward stands at the top as well, for those who read these files with jq or pandas.
    row = {"format_version": FORMAT_VERSION, "reward": episode.reward, **_EPISODE.dump_python(episode)}
    return json.dumps(row, separators=(",", ":")) + "\n"


def episode_from_json(row: object, where: str) -> Episode:
    check_version(row, FORMAT_VERSION, where)
    try:
        return _EPISODE.validate_python(row)
    except pydantic.ValidationError as error:
        raise UserError(f"{where} is not an episode. {describe_problems(error)}.") from error


def check_version(record: object, supported: int, where: str) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{where} has no format_version, so hs-jax did not write it.")
    if version > supported:
        raise UserError(f"{where} has format {version}, and this hs-jax reads up to {supported}. Upgrade it.")
