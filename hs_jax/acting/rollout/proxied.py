"""An episode's own proxy, which starts only if its harness asks for an endpoint."""

import asyncio
import contextlib
import functools
import hmac
import secrets
import socket
import weakref
from collections.abc import Coroutine, Sequence
from typing import Any

from hs_jax.acting.chat.budget import TokenBudget
from hs_jax.acting.harness.dispatch import run_call, without_aliases
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.proxy.channel import Channel
from hs_jax.acting.proxy.mcp import Toolbox
from hs_jax.acting.proxy.server import serving
from hs_jax.acting.proxy.wire import RefusalError
from hs_jax.core.errors import ContextOverflowError
from hs_jax.core.protocols import Chat, Endpoint, Harness, Sandbox, Tool
from hs_jax.core.trajectory.episode import Status

# Nothing else can reach a local sandbox without a network, so these are the same in all and no two prompts differ.
_SANDBOX_PORT, _SANDBOX_KEY = 47801, "sandbox"


class EpisodeProxy(contextlib.AsyncExitStack):
    def __init__(
        self, harness: Harness, chat: Chat, budget: TokenBudget, sandbox: Sandbox, toolbox: Toolbox, is_exposed: bool
    ) -> None:
        super().__init__()
        agent = harness if isinstance(harness, ExternalHarness) else None
        patterns = agent.definition.role_patterns if agent else {}
        self._channel = Channel(chat, budget.window, budget.settings.max_turns, patterns, toolbox)
        self._budget, self._sandbox = budget, sandbox if agent else None
        self._key = _SANDBOX_KEY if agent and not is_exposed else secrets.token_urlsafe(24)
        self._starting = asyncio.Lock()
        self.url = ""  # Empty until it has started.

    async def endpoint(self) -> Endpoint:
        async with self._starting:
            if not self.url:
                self._budget.use_as_one_window()
                inside = self._sandbox
                listener = await inside.listen(_SANDBOX_PORT) if inside else socket.create_server(("127.0.0.1", 0))
                # aiohttp caches its last 1,024 handlers, which must not keep whole episodes in memory.
                channel_of = functools.partial(EpisodeProxy._channel_of, weakref.proxy(self))
                await self.enter_async_context(serving(self.enter_context(listener), channel_of))
                self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        window = self._budget.window
        return Endpoint(
            url=self.url,
            key=self._key,
            context_tokens=window,
            max_new_tokens=min(self._budget.settings.max_new_tokens, window),
        )

    async def oversee(self, work: Coroutine[Any, Any, Status]) -> Status:
        """What went wrong in the proxy stops the harness, and counts before whatever the harness made of it."""
        channel, running = self._channel, asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [running, channel.failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not channel.failure.done():
                await channel.settle()
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            await channel.settle(0)
        if channel.failure.done():
            raise channel.failure.result()
        if channel.overflowed:
            raise ContextOverflowError("The agent stopped at a request that was too long.")
        return running.result()

    def _channel_of(self, key: str) -> Channel:
        if self._key != _SANDBOX_KEY and not hmac.compare_digest(key.encode(errors="replace"), self._key.encode()):
            raise RefusalError(401, "That is not this episode's key.")
        return self._channel


def make_toolbox(tools: Sequence[Tool], sandbox: Sandbox, max_chars: int) -> Toolbox:
    run = functools.partial(run_call, tools=without_aliases(tools), sandbox=sandbox, max_chars=max_chars)
    return Toolbox([tool.spec for tool in tools], run)
