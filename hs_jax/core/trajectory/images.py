"""Images in a conversation. Each is named by its content, and is known to decode."""

import base64
import hashlib
import io
import os
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic

from hs_jax.core.errors import UserError
from hs_jax.core.files.text import raise_unreadable, user_path

MOST_PIXELS = 1 << 24  # The ceiling of rollout.max_image_pixels. A larger image is measured, but never decoded.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")  # Those of the vendors' APIs. Pillow hands some others to programs.
_SIZES: dict[str, tuple[str, int, int]] = {}  # By digest. An agent sends all its images again with each request.
_REMEMBERED = 1 << 16


@dataclass(frozen=True)
class Image:
    """Made by `Image.of`."""

    name: Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{64}\.[a-z]{3,4}$")]  # The file's SHA-256, and its format.
    width: int
    height: int
    at: int = 0  # So many characters of its message's text come before it.
    data: Annotated[str, pydantic.Field(exclude=True)] = field(default="", compare=False, repr=False)  # In base64.

    @classmethod
    def of(cls, source: Any) -> "Image":
        """From the bytes or the path of a PNG, JPEG, GIF or WebP file, or from an image of Pillow's."""
        if hasattr(source, "save"):
            source.save(file := io.BytesIO(), "PNG")
            source = file.getvalue()
        elif isinstance(source, str | os.PathLike):
            try:
                return cls.of(user_path(source).read_bytes())
            except OSError as error:
                raise_unreadable(error)
            except UserError as error:
                raise UserError(f"{source}: {error}") from error
        if not (known := _SIZES.get(digest := hashlib.sha256(source).hexdigest())):
            if len(_SIZES) >= _REMEMBERED:
                _SIZES.clear()
            known = _SIZES[digest] = _measure(source)
        return cls(f"{digest}.{known[0]}", *known[1:], data=base64.b64encode(source).decode())

    @property
    def media_type(self) -> str:
        return f"image/{self.name.rpartition('.')[2]}"

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"

    def read(self) -> bytes:
        return base64.b64decode(self.data)


@dataclass(frozen=True)
class ImageSpan:
    """Among some token ids, `start` is an image's first placeholder, and `stop` follows its last.

    A model may sample a placeholder, so the ids alone cannot tell where the images are.
    """

    image: Image
    start: int
    stop: int
    columns: int = 0  # Of the grid that its placeholders stand for. 0 if they have the positions of text.

    def moved(self, by: int) -> "ImageSpan":
        return ImageSpan(self.image, self.start + by, self.stop + by, self.columns)


def from_base64(text: str) -> Image:
    """Bare, in either alphabet, or as a data URL."""
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return Image.of(base64.urlsafe_b64decode(f"{encoded}=="))
    except ValueError as error:
        raise UserError(f"An image is not valid base64: {error}.") from error


def upright(content: bytes) -> Any:
    """An image of Pillow's, turned as its camera says."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(_open(content))


def _measure(content: bytes) -> tuple[str, int, int]:
    try:
        header = _open(content)
        kind = "jpeg" if header.format == "MPO" else header.format.lower()  # A phone's JPEG may hold further frames.
        whole = header if header.width * header.height > MOST_PIXELS else upright(content)
        return kind, whole.width, whole.height
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UserError(f"An image is no whole PNG, JPEG, GIF or WebP file ({type(error).__name__}).") from error


def _open(content: bytes) -> Any:
    from PIL import Image  # Not at the top, so that the command starts at once.

    return Image.open(io.BytesIO(content), formats=_FORMATS)
