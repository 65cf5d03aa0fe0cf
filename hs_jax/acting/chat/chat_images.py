"""The images of a chat in a data set, in the three ways that trainers write them.

OpenAI's parts hold a data URL or a path. TRL's parts are bare, and LLaMA-Factory writes `<image>` in the text: for
those two, the row's `images` lists them in order.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import is_url
from hs_jax.core.files.text import user_path
from hs_jax.core.trajectory.images import Image, from_base64
from hs_jax.core.trajectory.messages import join_parts

_TAG, _COLUMNS = "<image>", ("images", "image")


def take_images(row: Any, folder: Path, where: str) -> tuple[Any, dict[int, tuple[Image, ...]]]:
    """The row with only text in its messages, and the images of each message that has any."""
    if not (isinstance(row, dict) and isinstance(row.get("messages"), list)):
        return row, {}
    listed: Any = next(filter(None, map(row.get, _COLUMNS)), [])
    listed = listed if isinstance(listed, list) else [listed]
    waiting, messages, found = iter(listed), list(row["messages"]), {}
    for at, message in enumerate(messages):
        parts = list(_parts(message.get("content") if isinstance(message, dict) else None, bool(listed)))
        if not all(isinstance(part, str) for part in parts):
            try:
                read = [part if isinstance(part, str) else _read(part[0] or next(waiting), folder) for part in parts]
            except StopIteration:
                raise UserError(f"{where} has more places for images than `images` lists.") from None
            except UserError as error:
                raise UserError(f"{where}: {error}") from error
            content, found[at] = join_parts(read, between="")
            messages[at] = message | {"content": content}
    if not found:  # Then the column is named among the keys that are not used.
        return row, {}
    if list(waiting):
        raise UserError(f"{where} lists more `images` than its messages have places for.")
    return {key: value for key, value in row.items() if key not in _COLUMNS} | {"messages": messages}, found


def has_image_parts(row: dict[str, Any]) -> bool:
    contents = (message.get("content") for message in row["messages"] if isinstance(message, dict))
    return any(isinstance(part, tuple) for content in contents for part in _parts(content, has_list=False))


def _parts(content: Any, has_list: bool) -> Iterator[str | tuple[Any]]:
    """An image is its source in a tuple, or None there for the next that is listed."""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and (_is_image(part) or isinstance(part.get("text"), str)) for part in parts):
        return  # What is wrong with it is told when the chat is validated.
    for part in parts:
        if _is_image(part):
            yield (next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None),)
        else:
            pieces = re.split(f"({_TAG})", part["text"]) if has_list else [part["text"]]
            yield from ((None,) if has_list and piece == _TAG else piece for piece in pieces)


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url", "input_image")


def _read(source: Any, folder: Path) -> Image:
    if isinstance(source, dict):  # As `datasets` writes an image, or OpenAI its URL.
        if isinstance(source.get("bytes"), str):
            return from_base64(source["bytes"])
        source = source.get("url") or source.get("path")
    if not isinstance(source, str) or is_url(source) or "\0" in source:
        raise UserError(f"an image must be a data URL or a local path, and not {source!r:.100}. Nothing is downloaded.")
    if source.startswith("data:"):
        return from_base64(source)
    return Image.of(folder / user_path(source))
