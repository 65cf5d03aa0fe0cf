"""How a model takes an image: the tokens that stand for it, and its patches. transformers prepares the pixels."""

import abc
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hs_jax.core.errors import UserError
from hs_jax.core.files.logs import write_json
from hs_jax.core.files.models import PROCESSOR_FILES
from hs_jax.core.files.text import read_json
from hs_jax.core.trajectory.images import Image, ImageSpan, upright


class Patches(NamedTuple):
    """Those of one token follow each other, and the tokens go row by row."""

    values: Float[np.ndarray, "tiles patches values"]
    rows: int  # Of the patches in a tile.
    columns: int


class ImageProcessor(abc.ABC):
    placeholder: str  # A chat template writes it once for each image.
    _class_name: str

    def __init__(self, folder: Path, config: dict[str, Any], longest_edge: int) -> None:
        self._folder, self._config, self._longest_edge = folder, config, longest_edge

    @abc.abstractmethod
    def text_for(self, image: Image) -> str:
        """What replaces that placeholder. Raises `ValueError` for an image of a shape that the model cannot take."""

    @abc.abstractmethod
    def patches(self, image: Image) -> Patches: ...

    @abc.abstractmethod
    def _size(self, own: dict[str, int]) -> dict[str, int]:
        """transformers' `size` under `model.image_size`."""

    def columns(self, image: Image) -> int:
        return 0

    def spans(self, ids: Sequence[int], placeholder_id: int, images: Sequence[Image]) -> list[ImageSpan] | None:
        """None unless the placeholders among `ids` are just those of `images`."""
        places = np.flatnonzero(np.asarray(ids) == placeholder_id).tolist()
        ends = np.cumsum([0, *(self.text_for(image).count(self.placeholder) for image in images)]).tolist()
        if ends[-1] != len(places):
            return None
        bounds = zip(images, ends, ends[1:], strict=False)
        return [ImageSpan(image, places[a], places[b - 1] + 1, self.columns(image)) for image, a, b in bounds]

    def write_size(self, folder: Path) -> None:
        """Into the processor's files there, so that transformers scales images as `model.image_size` does."""
        for name in ("preprocessor_config.json", "processor_config.json") if self._longest_edge else ():
            config = read_json(folder / name) if (folder / name).is_file() else {}
            if own := config if name.startswith("pre") else config.get("image_processor"):
                own["size"] = dict(self.backend.size)
                write_json(folder / name, config)

    @functools.cached_property
    def backend(self) -> Any:
        """Loaded at the first image, since that takes seconds. It is the one that needs no PyTorch."""
        import transformers

        try:
            backend = getattr(transformers, self._class_name).from_pretrained(self._folder)
        except Exception as error:
            raise UserError(f"model.path: cannot read the image processor in {self._folder}: {error}") from error
        if self._longest_edge:
            backend.size = type(backend.size)(**self._size(dict(backend.size)))
        return backend


class _Qwen(ImageProcessor):
    """One grid of any shape."""

    placeholder, _class_name = "<|image_pad|>", "Qwen2VLImageProcessorPil"

    def text_for(self, image: Image) -> str:
        rows, columns = self._grid(image)
        return self.placeholder * (rows * columns)

    def columns(self, image: Image) -> int:
        return self._grid(image)[1]

    def patches(self, image: Image) -> Patches:
        prepared = self.backend([upright(image.read())], return_tensors="np")
        return Patches(prepared["pixel_values"][None], *prepared["image_grid_thw"][0, 1:].tolist())

    def _size(self, own: dict[str, int]) -> dict[str, int]:
        area = self._longest_edge**2  # Despite their names, both are areas.
        return {"shortest_edge": min(own["shortest_edge"], area), "longest_edge": area}

    def _grid(self, image: Image) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self.backend.patch_size * self.backend.merge_size, self.backend.size
        height, width = smart_resize(image.height, image.width, side, size.shortest_edge, size.longest_edge)
        return height // side, width // side


class _Idefics3(ImageProcessor):
    """Square tiles, and then the whole image as one more."""

    placeholder, _class_name = "<image>", "Idefics3ImageProcessorPil"

    def text_for(self, image: Image) -> str:
        rows, columns = self._tiles(image.height, image.width)
        edge, tile = "<fake_token_around_image>", self.placeholder * (self._side // self._merge) ** 2
        lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        return "\n".join([*lines, *[""] * bool(lines), f"{edge}<global-img>{tile}{edge}"])

    def patches(self, image: Image) -> Patches:
        (tiles,) = self.backend([[upright(image.read())]], return_tensors="np")["pixel_values"]
        axis = self._side // self._merge, self._merge, tiles.shape[-1] // self._side
        cut = tiles.reshape(*tiles.shape[:2], *axis, *axis).transpose(0, 2, 5, 3, 6, 1, 4, 7)
        return Patches(cut.reshape(len(tiles), self._side**2, -1), self._side, self._side)

    def _size(self, own: dict[str, int]) -> dict[str, int]:
        return {"longest_edge": self._longest_edge}

    def _tiles(self, height: int, width: int) -> tuple[int, int]:
        """Found by cutting a blank image, since `get_number_of_image_patches` miscounts under some sizes."""
        if (height, width) not in self._grids:
            quick = {"resample": 0, "do_rescale": False, "do_normalize": False, "do_pad": False}
            blank = np.zeros((3, height, width), np.uint8)
            cut = self.backend([[blank]], return_row_col_info=True, input_data_format="channels_first", **quick)
            self._grids[height, width] = cut["rows"][0][0], cut["cols"][0][0]
        return self._grids[height, width]

    @functools.cached_property
    def _grids(self) -> dict[tuple[int, int], tuple[int, int]]:
        return {}

    @property
    def _merge(self) -> int:
        return self._config.get("scale_factor", 2)

    @property
    def _side(self) -> int:
        """Of a tile, in patches."""
        return self.backend.max_image_size["longest_edge"] // self._config["vision_config"].get("patch_size", 32)


_KINDS: dict[str, type[_Qwen | _Idefics3]] = {"qwen3_5": _Qwen, "qwen3_5_moe": _Qwen, "idefics3": _Idefics3}


def load_processor(folder: Path, longest_edge: int = 0) -> ImageProcessor | None:
    """None for a model that does not see."""
    config = read_json(folder / "config.json")
    kind = _KINDS.get(str(config.get("model_type")))
    sees = kind and config.get("vision_config") and any((folder / name).is_file() for name in PROCESSOR_FILES)
    return kind(folder, config, longest_edge) if kind and sees else None
