"""One page in Chromium: what can be seen of it, and the mouse and the keyboard.

The page's clock stands still except in `wait`. So neither a slow model nor a busy machine changes what happens, and the
rollouts of a group see the same pixels for as long as they act alike.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hs_jax.acting.browser.devtools import DevTools, Json
from hs_jax.acting.browser.elements import STYLES, Box, Element, Point, elements_of
from hs_jax.acting.browser.site import ORIGIN, Page, answer
from hs_jax.core.errors import ToolError
from hs_jax.core.trajectory.images import Image, from_base64

_SETUP = Path(__file__).with_name("setup.js").read_text()
_FIRST_MOMENT = 1_750_000_000  # In June 2025.
_LOADING_SECONDS = 1.0
_BUSY_TASKS = 10_000  # After so many in a row, time passes for a page that never rests.


class Window:
    def __init__(self, tools: DevTools, page: Page) -> None:
        self._tools, self._page = tools, page

    async def load(self) -> None:
        tools, page = self._tools, self._page
        tools.handlers["Fetch.requestPaused"] = self._serve
        dismiss = functools.partial(tools.send, "Page.handleJavaScriptDialog", accept=True)
        tools.handlers["Page.javascriptDialogOpening"] = lambda dialog: dismiss()
        for domain in ("Inspector", "Page", "Fetch"):
            await tools.call(f"{domain}.enable")
        size = {"width": page.width, "height": page.height, "deviceScaleFactor": 1, "mobile": False}
        await tools.call("Emulation.setDeviceMetricsOverride", **size)
        await tools.call("Emulation.setFocusEmulationEnabled", enabled=True)
        await tools.call("Page.addScriptToEvaluateOnNewDocument", source=f"({_SETUP})({page.seed % 2**31})")
        await tools.call("Emulation.setVirtualTimePolicy", policy="pause", initialVirtualTime=_FIRST_MOMENT)
        await tools.call("Page.navigate", url=f"{ORIGIN}/{page.start}")
        await self.wait(_LOADING_SECONDS)

    async def evaluate(self, script: str) -> Any:
        """The value of its last statement."""
        found = await self._tools.call("Runtime.evaluate", expression=script, returnByValue=True)
        if problem := found.get("exceptionDetails"):
            raise ToolError(problem.get("exception", {}).get("description") or problem["text"])
        return found["result"].get("value")

    async def screenshot(self) -> Image:
        return from_base64((await self._tools.call("Page.captureScreenshot"))["data"])

    async def elements(self) -> list[Element]:
        snapshot = await self._tools.call("DOMSnapshot.captureSnapshot", computedStyles=STYLES)
        tree = await self._tools.call("Accessibility.getFullAXTree")
        return list(elements_of(snapshot, tree, Box(0, 0, self._page.width, self._page.height)))

    async def click(self, point: Point) -> None:
        await self._mouse("mouseMoved", point)
        for kind in ("mousePressed", "mouseReleased"):
            await self._mouse(kind, point, button="left", clickCount=1)

    async def scroll(self, point: Point, right: int, down: int) -> None:
        await self._mouse("mouseWheel", point, deltaX=right, deltaY=down)

    async def press(self, events: Iterable[Json]) -> None:
        for event in events:
            await self._tools.call("Input.dispatchKeyEvent", **event)

    async def wait(self, seconds: float) -> None:
        """By the page's clock, which takes as little real time as its scripts need."""
        policy = {"policy": "pauseIfNetworkFetchesPending", "maxVirtualTimeTaskStarvationCount": _BUSY_TASKS}
        self._tools.send("Emulation.setVirtualTimePolicy", **policy, budget=1000 * seconds)
        await self._tools.wait_for("Emulation.virtualTimeBudgetExpired")

    async def _mouse(self, kind: str, point: Point, **more: Any) -> None:
        await self._tools.call("Input.dispatchMouseEvent", type=kind, x=point[0], y=point[1], **more)

    def _serve(self, request: Json) -> None:
        if found := answer(self._page, request["request"]["url"]):
            self._tools.send("Fetch.fulfillRequest", requestId=request["requestId"], **found)
        else:  # Unlike any other failure, this leaves the page where it is.
            self._tools.send("Fetch.failRequest", requestId=request["requestId"], errorReason="Aborted")
