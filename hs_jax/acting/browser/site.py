"""A page, and the answers to its requests. The browser has neither a network nor the page's files, but only these."""

import base64
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yarl import URL

from hs_jax.acting.browser.script_policy import only_own_scripts

ORIGIN = URL("https://page.test")
_TYPES = mimetypes.MimeTypes()  # Python's own table, and not this machine's.


@dataclass(frozen=True, kw_only=True)
class Page:
    """`instruction`, `ended` and `check` are JavaScript, which the browser is given only when their turn comes."""

    files: Mapping[str, Path]  # By their paths in a URL.
    start: str
    width: int
    height: int
    seed: int
    instruction: str  # It runs once the page has loaded, and gives what the agent is asked.
    ended: str  # Whether the page is done with the agent.
    check: str  # The reward, or an object of scores that has it as `reward`.
    any_scripts: bool = False  # Otherwise only the files' own run, even if the page takes typed text for HTML or code.


ANY_PAGE = Page(files={}, start="", width=1280, height=720, seed=0, instruction="", ended="", check="")  # For previews.


def answer(page: Page, url: str) -> dict[str, Any] | None:
    """For `Fetch.fulfillRequest`. None for a request to anywhere else."""
    if not url.startswith(f"{ORIGIN}/"):
        return None
    name = URL(url).path[1:]
    if not (file := page.files.get(f"{name}index.html" if name[-1:] in ("", "/") else name)):
        return {"responseCode": 404, "body": ""}
    content, kind = file.read_bytes(), _TYPES.guess_type(file.name)[0] or "application/octet-stream"
    is_utf8 = kind.startswith("text/") and content.decode(errors="replace").encode() == content
    headers = {"Content-Type": kind + "; charset=utf-8" * is_utf8}
    if kind == "text/html" and not page.any_scripts:
        headers["Content-Security-Policy"] = only_own_scripts(
            content.decode("utf-8" if is_utf8 else "cp1252", "replace")
        )
    listed = [{"name": name, "value": value} for name, value in headers.items()]
    return {"responseCode": 200, "responseHeaders": listed, "body": base64.b64encode(content).decode()}
