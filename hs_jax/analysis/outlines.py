"""Stored episodes without their messages and calls, which are nearly all of a line and of the time to read it."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from hs_jax.core.errors import UserError
from hs_jax.core.files.formats import NewerFormatError
from hs_jax.core.files.logs import whole_lines
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.store import EPISODE
from hs_jax.workdir.folder import Folder

_BULK = b',"messages":['  # It cannot stand within a string, where each quote is escaped.


class Outline(NamedTuple):
    number: int  # Of its line.
    episode: Episode  # Up to its `seconds`.
    line: bytes
    where: str

    def whole(self) -> Episode:
        return _parse(self.line, self.where)


def read_outlines(folder: Folder, name: str) -> Iterator[Outline]:
    """A damaged line is left out, with a warning."""
    for number, line in enumerate(whole_lines(folder.path / name), start=1):
        if not line.strip():
            continue
        where, bulk = f"{folder.path}/{name}, line {number}", line.find(_BULK)
        try:
            episode = _parse(line if bulk < 0 else line[:bulk] + b"}", where)
        except NewerFormatError:
            raise
        except UserError:
            warn(f"{where} is damaged, and is left out.")
        else:
            yield Outline(number, episode, line, where)


def _parse(line: bytes, where: str) -> Episode:
    try:
        return EPISODE.parse(json.loads(line), where)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is damaged.") from error
