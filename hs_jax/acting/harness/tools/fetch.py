"""The web fetch tool. It serves the local corpus's documents, and the public web if that is switched on."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bs4 import BeautifulSoup, UnicodeDammit

from hs_jax.acting.harness.tools.corpus import Corpus
from hs_jax.acting.harness.tools.public_web import Resolver, Response, Transport, download, get_from, resolve_with_dns
from hs_jax.acting.harness.tools.schema import STRING, bare_spec
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Sandbox, ToolResult


@dataclass
class WebFetch:
    online: bool = False
    corpus: Corpus | None = None
    resolve: Resolver = resolve_with_dns
    transport: Transport = get_from
    spec = bare_spec("web_fetch", required={"url": STRING})

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        if self.corpus and (document := self.corpus.get(arguments["url"])):
            return ToolResult(document.text)
        if not self.online:
            raise ToolError("The page cannot be fetched: this machine is offline. Work with the local files.")
        response = await download(arguments["url"], self.resolve, self.transport)
        if response.status >= 400:
            raise ToolError(f"The server answered with status {response.status}.")
        if not (response.content_type.startswith("text/") or response.content_type.endswith(("json", "xml"))):
            raise ToolError(f"The page is {response.content_type}, not text.")
        try:
            return ToolResult(await asyncio.to_thread(_text_of, response) or "[empty page]")
        except Exception as error:  # The model chose the page, so no page may end its episode unscored.
            raise ToolError(f"The page could not be read ({type(error).__name__}).") from error


def _text_of(response: Response) -> str:
    text = UnicodeDammit(response.body, [response.charset or "utf-8"]).unicode_markup or ""
    if "html" not in response.content_type:
        return text
    page = BeautifulSoup(text, "html.parser")
    for block in page(["p", "div", "br", "li", "tr", "title", "pre", "h1", "h2", "h3", "h4"]):
        block.insert_after("\n")
    for cell in page(["td", "th"]):
        cell.insert_after(" ")
    return "\n".join(filter(None, map(str.strip, page.get_text().splitlines())))
