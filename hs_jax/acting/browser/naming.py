"""The three ways to name a target, each as the model reads it and as it writes it."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from hs_jax.acting.browser.elements import Element, Point
from hs_jax.acting.browser.visit import Visit
from hs_jax.core.errors import ToolError
from hs_jax.core.trajectory.images import Image, upright

_MOST_NAME = 300  # Characters.


class Naming(abc.ABC):
    parameters: ClassVar[dict[str, Any]]

    def __init__(self, visit: Visit) -> None:
        self.visit = visit

    @abc.abstractmethod
    def explanation(self) -> str: ...

    @abc.abstractmethod
    def label(self, element: Element) -> str: ...

    @abc.abstractmethod
    async def point(self, arguments: Mapping[str, Any]) -> Point: ...

    async def screenshot(self) -> Image:
        return await self.visit.screenshot()

    async def tree(self) -> str:
        """It lists only what lies in the window, so that it must be scrolled as a screenshot must."""
        elements = await self.visit.elements()
        lines = [self._line(element) for element in elements if not element.box.is_empty]
        hidden = len(elements) - len(lines)
        return "\n".join(lines + [f"({hidden} more out of view)"] * bool(hidden)) or "(The page is empty.)"

    def _line(self, element: Element) -> str:
        is_cut = element.role != "text" and len(element.name) > _MOST_NAME  # The window bounds a text.
        name = [f'"{element.name[:_MOST_NAME]}..."' if is_cut else f'"{element.name}"'] * bool(element.name)
        return "  " * element.depth + " ".join([f"[{self.label(element)}]", element.role, *name, *element.details])


class Pixels(Naming):
    parameters: ClassVar = {"x": {"type": "number"}, "y": {"type": "number"}}

    @property
    def extent(self) -> Point:
        return self.visit.page.width, self.visit.page.height

    def explanation(self) -> str:
        return "A target is a point x, y. The top left is 0, 0, and the bottom right is {}, {}.".format(*self.extent)

    def label(self, element: Element) -> str:
        (x, y), page = element.box.centre, self.visit.page
        return f"{-(-x * self.extent[0] // page.width)}, {-(-y * self.extent[1] // page.height)}"

    async def point(self, arguments: Mapping[str, Any]) -> Point:
        (x, y), (right, bottom), page = (arguments["x"], arguments["y"]), self.extent, self.visit.page
        if not (0 <= x <= right and 0 <= y <= bottom):
            raise ToolError(f"that point is outside the window, which ends at {right}, {bottom}.")
        return min(int(x * page.width / right), page.width - 1), min(int(y * page.height / bottom), page.height - 1)


class Thousandths(Pixels):
    """As Qwen's models name a point."""

    extent = (1000, 1000)


class Numbers(Naming):
    parameters: ClassVar = {"element": {"type": "integer"}}

    def explanation(self) -> str:
        return "A target is the number of an element."

    def label(self, element: Element) -> str:
        return str(self.visit.number_of(element))

    async def point(self, arguments: Mapping[str, Any]) -> Point:
        for element in await self._in_view():
            if self.visit.number_of(element) == arguments["element"]:
                return element.box.centre
        raise ToolError(f"no element {arguments['element']} is in view.")

    async def screenshot(self) -> Image:
        """With the number of each element that reacts (Set-of-Mark prompting, arXiv 2310.11441)."""
        from PIL import ImageDraw

        picture = upright((await self.visit.screenshot()).read()).convert("RGB")
        draw = ImageDraw.Draw(picture)
        for element in await self._in_view():
            label = self.label(element)  # Also of those that get no mark, so that all views number alike.
            if element.reacts:
                left, top, right, bottom = element.box
                corner = right - draw.textlength(label), max(top - 6, 0)
                draw.rectangle((left, top, right - 1, bottom - 1), outline="crimson")
                draw.rectangle(draw.textbbox(corner, label), fill="crimson", outline="crimson")
                draw.text(corner, label, fill="white")
        return Image.of(picture)

    async def _in_view(self) -> list[Element]:
        return [element for element in await self.visit.elements() if not element.box.is_empty]


NAMINGS: tuple[type[Pixels | Numbers], ...] = (Pixels, Thousandths, Numbers)
