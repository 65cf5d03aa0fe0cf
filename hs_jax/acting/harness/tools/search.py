"""The search tool, over a SearXNG-style endpoint or a local corpus. With neither, it says that it is offline."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

from hs_jax.acting.harness.tools.corpus import Corpus, Document
from hs_jax.acting.harness.tools.schema import STRING, bare_spec
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Sandbox, ToolResult

RESULTS = 5
_SECONDS = 30


@dataclass
class WebSearch:
    endpoint: str = ""
    corpus: Corpus | None = None
    spec = bare_spec("web_search", required={"query": STRING})

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        if self.corpus:
            results = await asyncio.to_thread(self.corpus.search, arguments["query"], RESULTS)
        elif self.endpoint:
            results = await _ask_endpoint(self.endpoint, arguments["query"])
        else:
            raise ToolError("Search is not available: this machine is offline. Work with the local files.")
        entries = [f"{rank}. {hit.title}\n{hit.url}\n{hit.text}" for rank, hit in enumerate(results, start=1)]
        return ToolResult("\n\n".join(entries) or "No results.")


async def _ask_endpoint(endpoint: str, query: str) -> list[Document]:
    url = endpoint.rstrip("/").removesuffix("/search") + "/search"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_SECONDS)) as session,
            # SearXNG answers a query like "!!g word" with a redirect to another site.
            session.get(url, params={"q": query, "format": "json"}, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise ToolError(f"The search service answered with status {response.status}.")
            hits = (await response.json(content_type=None))["results"][:RESULTS]
        return [Document(*(str(hit.get(key) or "") for key in ("title", "url", "content"))) for hit in hits]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError) as error:
        # The error's own text would show the model the endpoint's address.
        raise ToolError(f"The search service failed ({type(error).__name__}).") from error
