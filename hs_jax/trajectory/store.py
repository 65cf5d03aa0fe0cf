"""Episodes on disk: JSON Lines, one episode a line, each with its format version."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pydantic

from hs_jax.bucket import BucketPath, is_url
from hs_jax.errors import UserError, describe_problems
from hs_jax.textfiles import Readable, read_jsonl, user_path
from hs_jax.trajectory.episode import Episode

FORMAT_VERSION = 1
_EPISODE_FILES = "[!.]*.jsonl"
_EPISODE = pydantic.TypeAdapter(Episode)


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
        return episode_files(user_path(location))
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


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """Writes a file that, after a crash at any moment, is either as it was or complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def whole_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line of a log that we append to, with its value. A last line that a crash tore is left out."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    yield line.rstrip("\n") + "\n", json.loads(line)
            except ValueError as error:
                if line.endswith("\n"):
                    raise UserError(f"{path}, line {number} is damaged. Repair or delete that line.") from error
