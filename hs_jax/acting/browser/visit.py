"""One episode's time on its page: the five actions, their record, and the grade."""

import itertools
import json
import numbers
from collections.abc import Awaitable, Callable, Sequence

from hs_jax.acting.browser.devtools import DevTools
from hs_jax.acting.browser.elements import Element, Point
from hs_jax.acting.browser.keys import chord_events, key_events
from hs_jax.acting.browser.site import Page
from hs_jax.acting.browser.window import Window, note
from hs_jax.core.errors import SandboxError, ToolError
from hs_jax.core.protocols import LimitReachedError, Sandbox, Task
from hs_jax.core.trajectory.episode import Grade, Screen
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message

DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
_SETTLING_SECONDS = 0.5  # Of the page's time, after each action.
_SCROLLED_SHARE = 1 / 3  # Of the window.


class Visit:
    """Nothing starts before `begin`."""

    def __init__(self, page: Page, open_browser: Callable[[], Awaitable[DevTools]] | None = None) -> None:
        self.page, self.instruction, self.has_ended = page, "", False
        self.screens: list[Screen] = []
        self._open_browser = open_browser
        self._window: Window | None = None
        self._screenshot: Image | None = None  # These two hold until the next action.
        self._elements: list[Element] | None = None
        self._numbers: dict[int, int] = {}

    @property
    def window(self) -> Window:
        assert self._window, "The visit has not begun."
        return self._window

    async def begin(self) -> None:
        assert self._open_browser, "The page is only to be looked at."
        self._window = Window(await self._open_browser(), self.page)
        try:
            await self.window.load()
            self.instruction = str(await self.window.evaluate(self.page.instruction))
            await self.window.wait(_SETTLING_SECONDS)
            await self.elements()  # So that a failure here is not the policy's.
            await self._look_for_the_end()  # So that a mistake in that script is noted.
        except (ToolError, LimitReachedError) as error:
            raise SandboxError(f"The page {self.page.start} did not load: {error}") from error

    async def screenshot(self) -> Image:
        self._screenshot = self._screenshot or await self.window.screenshot()
        return self._screenshot

    async def elements(self) -> list[Element]:
        if self._elements is None:
            await self.screenshot()  # It draws a frame, which ends a scroll.
            self._elements = await self.window.elements()
        return self._elements

    def number_of(self, element: Element) -> int:
        """From 1 on, as they are first shown. An element keeps its number."""
        return self._numbers.setdefault(element.node, len(self._numbers) + 1)

    async def click(self, point: Point) -> None:
        await self._act("click", lambda: self.window.click(point), point)

    async def type(self, text: str) -> None:
        events = itertools.chain.from_iterable(map(key_events, text))
        await self._act(f"type {json.dumps(text, ensure_ascii=False)}", lambda: self.window.press(events))

    async def key(self, keys: str) -> None:
        events = chord_events(keys)
        await self._act(f"key {keys}", lambda: self.window.press(events))

    async def scroll(self, direction: str, point: Point | None = None) -> None:
        size = self.page.width, self.page.height
        at = point or (size[0] // 2, size[1] // 2)
        right, down = (round(_SCROLLED_SHARE * a * b) for a, b in zip(DIRECTIONS[direction], size, strict=True))
        await self._act(f"scroll {direction}", lambda: self.window.scroll(at, right, down), at)

    async def wait(self, seconds: float = 1) -> None:
        await self._act(f"wait {seconds:g} s", lambda: self.window.wait(seconds))

    async def grade(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        found = await self.window.evaluate(self.page.check)
        scores = dict(found) if isinstance(found, dict) else {"reward": found}
        if not isinstance(reward := scores.pop("reward", None), numbers.Real):
            advice = "It must give a boolean, a number, or an object that has one as `reward`."
            return Grade(0.0, output=f"The check gave {json.dumps(found):.200}. {advice}", crashed=True)
        return Grade(float(reward), scores, output="\n".join(self.window.errors))

    def take_dialogs(self) -> str:
        said, self.window.dialogs = self.window.dialogs, []
        return "\n".join(f"A dialog was accepted. It said: {text}" for text in said)

    async def _act(self, action: str, do: Callable[[], Awaitable[None]], point: Point | None = None) -> None:
        if self.has_ended:  # MiniWoB++ would offer another try.
            raise ToolError("the task has ended.")
        self.screens.append(Screen(await self.screenshot(), action, point))
        self._screenshot = self._elements = None
        await do()
        await self.window.wait(_SETTLING_SECONDS)
        self.has_ended = await self._look_for_the_end()

    async def _look_for_the_end(self) -> bool:
        try:
            return bool(await self.window.evaluate(self.page.ended))
        except ToolError as error:  # The agent may be on a page that the script does not fit.
            note(self.window.errors, f"`ended` raised {error}")
            return False
