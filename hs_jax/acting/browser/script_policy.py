"""A Content-Security-Policy that lets a page run the scripts written in its files, and no text that was typed."""

import base64
import hashlib
import re
from html.parser import HTMLParser


def only_own_scripts(html: str) -> str:
    (found := _Scripts()).feed(re.sub(r"\r\n?", "\n", html))  # As a browser reads line ends.
    digests = sorted({base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in found.scripts})
    return " ".join(["script-src 'self' 'wasm-unsafe-eval' 'unsafe-hashes'", *(f"'sha256-{one}'" for one in digests)])


class _Scripts(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.scripts: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.scripts += (text for name, text in attrs if text and (name[:2] == "on" or text.startswith("javascript:")))

    def handle_data(self, data: str) -> None:
        if self.cdata_elem == "script":
            self.scripts.append(data)
