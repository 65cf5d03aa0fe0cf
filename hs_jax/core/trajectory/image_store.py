"""The images of stored episodes: one file each in the workdir's `images`, named by its content."""

import base64
import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, is_url, names_in
from hs_jax.core.files.logs import write_whole
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message
from hs_jax.core.trajectory.tree import Call

IMAGES = "images"
_BELOW_THE_WORKDIR = re.compile(r"/episodes/[^/]*\.jsonl$|/[^/]*$")
_DURING_TRAINING = re.compile(r"/eval(/before_change_\d+)?/step_\d+$")


def image_folder(episode_file: object) -> Path | BucketPath:
    """A run's steps and evaluations share one. A file outside a workdir has it as a neighbour."""
    location = str(episode_file) if is_url(str(episode_file)) else str(Path(str(episode_file)).absolute())
    return _shared_by(_BELOW_THE_WORKDIR.sub("", location, count=1))


def _shared_by(folder: str) -> Path | BucketPath:
    """An evaluation with a config is a workdir of its own, whatever its name."""
    place = BucketPath.parse if is_url(folder) else Path
    run = _DURING_TRAINING.sub("", folder)
    return place(f"{run if run != folder and 'config.json' not in names_in(place(folder)) else folder}/{IMAGES}")


def store_images(episodes: Iterable[Episode], episode_file: Path) -> None:
    """Before the episodes are written, so that none is ever without its images."""
    folder = Path(str(image_folder(episode_file)))
    for image in (image for episode in episodes for image in images_of(episode)):
        if not (folder / image.name).exists():
            write_whole(folder / image.name, image.read())


def with_images(episode: Episode, episode_file: object) -> Episode:
    """A stored line has only their names and sizes."""
    return map_images(episode, image_loader(episode_file))


def image_loader(episode_file: object) -> Callable[[Image], Image]:
    """It finds the folder once, at the first image, since in a bucket that can take a request."""
    folder = functools.cache(lambda: image_folder(episode_file))
    return lambda image: dataclasses.replace(image, data=_read(folder(), image.name))


def images_of(episode: Episode) -> list[Image]:
    found: dict[str, Image] = {}
    map_images(episode, lambda image: found.setdefault(image.name, image))
    return list(found.values())


def map_images(episode: Episode, change: Callable[[Image], Image]) -> Episode:
    def in_message(message: Message) -> Message:
        return dataclasses.replace(message, images=tuple(map(change, message.images))) if message.images else message

    def in_call(call: Call) -> Call:
        if not any(message.images for message in call.messages):
            return call
        tokens = call.tokens and dataclasses.replace(
            call.tokens, images=tuple(dataclasses.replace(s, image=change(s.image)) for s in call.tokens.images)
        )
        return dataclasses.replace(call, messages=tuple(map(in_message, call.messages)), tokens=tokens)

    return dataclasses.replace(
        episode,
        messages=tuple(map(in_message, episode.messages)),
        calls=tuple(map(in_call, episode.calls)),
        screens=tuple(dataclasses.replace(screen, image=change(screen.image)) for screen in episode.screens),
    )


@functools.lru_cache(maxsize=256)  # So that the episodes of a group share what they saw alike.
def _read(folder: Path | BucketPath, name: str) -> str:
    try:
        content = (folder / name).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {folder / name}: {error.strerror}. Copy {IMAGES} with the episodes.") from error
    if not name.startswith(hashlib.sha256(content).hexdigest()):
        raise UserError(f"{folder / name} is damaged or edited: it no longer has the content that it is named by.")
    return base64.b64encode(content).decode()
