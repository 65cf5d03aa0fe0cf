"""Episodes on disk: JSON Lines, one episode a line, each with its format version."""

import contextlib
import fnmatch
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hs_jax.core.files.bucket import BucketPath, is_url, names_in
from hs_jax.core.files.formats import Format
from hs_jax.core.files.logs import append_line, whole_lines, write_whole
from hs_jax.core.files.text import Readable, read_rows, user_path
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.image_store import store_images, with_images

EPISODE = Format[Episode]("episode", Episode)
EPISODE_LOG = "episodes.jsonl"  # The one file in episodes/ of an evaluation or a server, which append to it.
_LINE_START = b'{"format_version":'


@dataclass(frozen=True)
class _WithoutTornLine:
    file: Path

    def __str__(self) -> str:
        return str(self.file)

    def read_bytes(self) -> bytes:
        return b"".join(whole_lines(self.file))


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    store_images(episodes := list(episodes), path)
    write_whole(path, map(episode_line, episodes))


def append_episode(path: Path, episode: Episode, *, durable: bool = False) -> None:
    store_images([episode], path)
    append_line(path, episode_line(episode), durable=durable)


def read_episodes(path: str | os.PathLike[str]) -> Iterator[Episode]:
    """The episodes of a workdir, of a folder of episode files, or of one such file, in order."""
    for file in episode_files_at(path):
        yield from (with_images(EPISODE.parse(row, where), file) for where, row in read_rows(file))


def episode_files_at(location: str | os.PathLike[str]) -> Sequence[Readable]:
    """`location` is a local path or a gs:// URL."""
    path = BucketPath.parse(location) if is_url(location) else user_path(location)
    path = path / "episodes" if _is_folder(path / "episodes") else path
    files = [path / name for name in fnmatch.filter(names_in(path), "[!.]*.jsonl")] if _is_folder(path) else [path]
    return [_WithoutTornLine(file) if isinstance(file, Path) and _may_be_torn(file) else file for file in files]


def _is_folder(path: Path | BucketPath) -> bool:
    return path.is_dir() if isinstance(path, Path) else bool(names_in(path))


def _may_be_torn(path: Path) -> bool:
    """By a crash, or as it is still being written. In a file that is not ours, half a line stays an error."""
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        return False  # A pipe can be read only once.
    with contextlib.suppress(OSError), path.open("rb") as file:  # The reader explains it.
        start = file.read(len(_LINE_START))
        file.seek(-1, os.SEEK_END)
        return _LINE_START.startswith(start) and file.read() not in (b"\n", b"\r")
    return False


def episode_line(episode: Episode) -> str:
    # The reward stands at the top as well, for those who read these files with jq or pandas.
    return json.dumps(EPISODE.dump(episode, reward=episode.reward), separators=(",", ":")) + "\n"
