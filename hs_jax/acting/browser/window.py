"""One page in Chromium: what can be seen of it, and the mouse and the keyboard.

The page's clock stands still except in `wait`, and its frames go by that clock. So a slow model changes nothing, and a
busy machine moves an event by a few milliseconds at most. Rollouts that act alike therefore see the same pixels, unless
an animation began with such an event.
"""

import asyncio
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hs_jax.acting.browser.devtools import DevTools, Json
from hs_jax.acting.browser.elements import STYLES, Box, Element, Point, elements_of
from hs_jax.acting.browser.site import ORIGIN, Page, answer
from hs_jax.core.errors import ToolError
from hs_jax.core.trajectory.images import Image, from_base64

_SETUP, _SCROLL = (Path(__file__).with_name(name).read_text() for name in ("setup.js", "scroll.js"))
_FIRST_MOMENT = 1_750_000_000  # In June 2025.
_LOADING_SECONDS = 0.5
_FRAME_SECONDS, _MOST_FRAMES = 0.125, 40  # The second is for one wait.
_INSTANT, _LOADING_PATIENCE = 0.125, 10.0  # In the page's milliseconds, and in real seconds.
_MOST_NOTES, _NOTE_CHARACTERS = 10, 300
_BUSY_TASKS = 10_000  # After so many in a row, time passes for a page that never rests.


class Window:
    def __init__(self, tools: DevTools, page: Page) -> None:
        self._tools, self._page = tools, page
        self._now = 0.0  # The page's monotonic clock, in milliseconds.
        self._due = 0.0  # What it would be without the instants that loading and input take, whose number varies.
        self._loading: set[str] = set()
        self.dialogs: list[str] = []  # What they said. Each is accepted at once.
        self.errors: list[str] = []  # As the browser's console would show them.

    async def load(self) -> None:
        tools, page = self._tools, self._page
        size = {"width": page.width, "height": page.height}
        tab = await tools.call("Target.createTarget", url="about:blank", enableBeginFrameControl=True, **size)
        tools.session = (await tools.call("Target.attachToTarget", **tab, flatten=True))["sessionId"]
        tools.handlers["Fetch.requestPaused"] = self._serve
        tools.handlers["Page.javascriptDialogOpening"] = self._accept
        tools.handlers["Runtime.exceptionThrown"] = lambda said: note(self.errors, _problem(said["exceptionDetails"]))
        tools.handlers["Log.entryAdded"] = self._log
        tools.handlers["Network.requestWillBeSent"] = lambda request: self._loading.add(request["requestId"])
        for end in ("Network.loadingFinished", "Network.loadingFailed"):
            tools.handlers[end] = lambda request: self._loading.discard(request["requestId"])
        for domain in ("Inspector", "Page", "Network", "Fetch", "Log", "Runtime"):
            await tools.call(f"{domain}.enable")
        await tools.call("Emulation.setFocusEmulationEnabled", enabled=True)
        await tools.call("Page.addScriptToEvaluateOnNewDocument", source=f"({_SETUP})({page.seed % 2**31})")
        clock = await tools.call("Emulation.setVirtualTimePolicy", policy="pause", initialVirtualTime=_FIRST_MOMENT)
        self._now = self._due = clock["virtualTimeTicksBase"]
        await tools.call("Page.navigate", url=f"{ORIGIN}/{page.start}")
        await self.wait(_LOADING_SECONDS)

    async def evaluate(self, script: str) -> Any:
        """The value of its last statement. It runs as a block, so that it may declare a name again."""
        found = await self._tools.call("Runtime.evaluate", expression=f"{{\n{script}\n}}", returnByValue=True)
        if details := found.get("exceptionDetails"):
            raise ToolError(_problem(details))
        return found["result"].get("value")

    async def screenshot(self) -> Image:
        for _ in range(_MOST_FRAMES):  # The first frames of a new page may be empty.
            if data := (await self._frame(screenshot={"format": "png"})).get("screenshotData"):
                return from_base64(data)
            await self.wait(_FRAME_SECONDS)
        raise ToolError("the page draws nothing.")

    async def elements(self) -> list[Element]:
        snapshot = await self._tools.call("DOMSnapshot.captureSnapshot", computedStyles=STYLES)
        tree = await self._tools.call("Accessibility.getFullAXTree")
        return list(elements_of(snapshot, tree, Box(0, 0, self._page.width, self._page.height)))

    async def click(self, point: Point) -> None:
        await self._mouse("mouseMoved", point)
        for kind in ("mousePressed", "mouseReleased"):
            await self._mouse(kind, point, button="left", clickCount=1)

    async def scroll(self, point: Point, right: int, down: int) -> None:
        await self.evaluate(f"({_SCROLL})({point[0]}, {point[1]}, {right}, {down})")

    async def press(self, events: Iterable[Json]) -> None:
        for event in events:
            await self._input("Input.dispatchKeyEvent", **event)

    async def wait(self, seconds: float) -> None:
        """By the page's clock, which takes as little real time as its scripts need."""
        frames = min(math.ceil(seconds / _FRAME_SECONDS), _MOST_FRAMES)
        for _ in range(frames):
            await self._finish_loading()
            self._due += math.ceil(1000 * seconds / frames)
            await self._advance(max(self._due - self._now, _INSTANT))
            await self._frame()
        await self._finish_loading()

    async def _finish_loading(self) -> None:
        """Requests take real time, and almost none of the page's."""
        deadline = time.monotonic() + _LOADING_PATIENCE
        while self._loading and time.monotonic() < deadline:
            await self._advance(_INSTANT)
            await asyncio.sleep(0.002)
        self._loading.clear()

    async def _advance(self, milliseconds: float) -> None:
        policy = {"policy": "advance", "maxVirtualTimeTaskStarvationCount": _BUSY_TASKS}
        self._tools.send("Emulation.setVirtualTimePolicy", **policy, budget=milliseconds)
        await self._tools.wait_for("Emulation.virtualTimeBudgetExpired")
        self._now += milliseconds

    async def _frame(self, **more: Any) -> Json:
        await self._advance(_INSTANT)  # No two frames may be at one time.
        return await self._tools.call("HeadlessExperimental.beginFrame", frameTimeTicks=self._now, **more)

    async def _input(self, method: str, **event: Any) -> None:
        """A page takes some events only with its next frame."""
        taken = asyncio.ensure_future(self._tools.call(method, **event))
        try:
            while not (await asyncio.wait([taken], timeout=0.02))[0]:
                await self._frame()
            await taken
        finally:
            taken.cancel()

    async def _mouse(self, kind: str, point: Point, **more: Any) -> None:
        await self._input("Input.dispatchMouseEvent", type=kind, x=point[0], y=point[1], **more)

    def _accept(self, dialog: Json) -> None:
        note(self.dialogs, dialog["message"])
        self._tools.send("Page.handleJavaScriptDialog", accept=True)

    def _log(self, said: Json) -> None:
        if (entry := said["entry"])["level"] == "error":
            note(self.errors, f"{entry.get('url', '')}: {entry['text']}")

    def _serve(self, request: Json) -> None:
        if found := answer(self._page, request["request"]["url"]):
            self._tools.send("Fetch.fulfillRequest", requestId=request["requestId"], **found)
        else:  # Unlike any other failure, this leaves the page where it is.
            self._tools.send("Fetch.failRequest", requestId=request["requestId"], errorReason="Aborted")
            note(self.errors, f"{request['request']['url']} is not among the page's files, and there is no network.")


def note(notes: list[str], text: str) -> None:
    """A page may repeat itself without end."""
    short = " ".join(text[:_NOTE_CHARACTERS].split()).encode(errors="replace").decode()
    if short and short not in notes and len(notes) < _MOST_NOTES:
        notes.append(short)


def _problem(details: Json) -> str:
    return details.get("exception", {}).get("description") or details["text"]
