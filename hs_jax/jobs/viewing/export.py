"""`hs-jax episodes --atif`: one ATIF file for each episode."""

import re
from collections.abc import Iterable

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.logs import write_whole
from hs_jax.core.files.text import user_path
from hs_jax.core.trajectory.atif.write import atif_text
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.image_store import store_images

_LONGEST_PART = 80  # Of a file's name, which may have 255 bytes.


def export_atif(episodes: Iterable[tuple[str, Episode, str]], out: str) -> None:
    """Each comes with its id in the list, and the name of its model."""
    folder, count = user_path(out), 0
    try:
        if not out or is_url(out) or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
            raise UserError(f"--atif={out} must name a local folder that is new or empty. Nothing was written.")
        for name, episode, model in episodes:
            try:
                text = atif_text(episode, model)
            except ValueError as error:
                raise UserError(f"Episode {name} cannot be written as ATIF: {error}. Filter it out.") from error
            store_images([episode], file := folder / _file_name(name, episode))
            write_whole(file, [text, "\n"])
            count += 1
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --atif.") from error
    if not count:
        raise UserError("No episode matches, so nothing was written.")
    print(f"Wrote {count:,} ATIF file(s) to {out}")


def _file_name(name: str, episode: Episode) -> str:
    """The id makes it unique, and sorts the files as the list is sorted."""
    parts = re.sub(r"\d+", lambda number: number[0].zfill(6), name), episode.task, episode.harness
    return "_".join(re.sub(r"[^A-Za-z0-9+]+", "-", part)[:_LONGEST_PART] for part in parts) + ".json"
