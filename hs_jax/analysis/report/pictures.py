"""An episode's images, small enough for the page to hold."""

import base64
import dataclasses
import io

from hs_jax.core.errors import UserError
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.image_store import image_loader, images_of
from hs_jax.core.trajectory.images import MOST_PIXELS, Image, upright

_MOST_BYTES, _LONGEST_EDGE = 1 << 20, 640  # The first is for one episode.


def pictures_of(episode: Episode, episode_file: object) -> dict[str, str]:
    """Data URLs by name, the browser's screens first. The page says which are missing."""
    screens = images_of(dataclasses.replace(episode, messages=(), calls=()))
    pictures, room, load = dict[str, str](), _MOST_BYTES, image_loader(episode_file)
    for image in {image.name: image for image in (*screens, *images_of(episode))}.values():
        try:
            url = _small(image if image.data else load(image))
        except UserError:
            continue
        if (room := room - len(url)) < 0:
            break
        pictures[image.name] = url
    return pictures


def _small(image: Image) -> str:
    if image.width * image.height > MOST_PIXELS:
        raise UserError("It is too large to decode.")
    picture = upright(image.read()).convert("RGBA")
    picture.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    picture.save(file := io.BytesIO(), "WEBP", quality=80, method=2)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
