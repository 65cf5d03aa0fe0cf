"""Downloads a page that the model chose, from public addresses only.

This runs on the host. Every hop of a redirect is resolved and checked, and the connection goes to the very
address that was checked, so a second DNS answer cannot redirect it.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from hs_jax.core.errors import ToolError

MAX_REDIRECTS = 5
MAX_BYTES = 2 << 20
_SECONDS = 30
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_AZURE_HOST_AGENT = ipaddress.ip_address("168.63.129.16")  # A platform address in public space.


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    content_type: str = "text/plain"
    charset: str | None = None
    location: str | None = None


Resolver = Callable[[str], Awaitable[list[str]]]
Transport = Callable[[URL, str], Awaitable[Response]]


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if embedded:
            return is_public(str(embedded))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved or ip == _AZURE_HOST_AGENT)


async def download(address: str, resolve: Resolver, transport: Transport) -> Response:
    try:
        async with asyncio.timeout(_SECONDS):
            url = URL(address.strip())
            for _ in range(MAX_REDIRECTS + 1):
                response = await transport(url, await _public_address(url, resolve))
                if response.status not in (301, 302, 303, 307, 308) or not response.location:
                    return response
                url = url.join(URL(response.location))
    except ToolError:
        raise
    except Exception as error:  # URL parsers raise all kinds, and the model wrote the address.
        raise ToolError(f"The page could not be fetched ({type(error).__name__}).") from error
    raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times.")


async def resolve_with_dns(host: str) -> list[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(answer[4][0]) for answer in answers]


async def get_from(url: URL, address: str) -> Response:
    """One GET of `url`, sent to `address`."""
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=_Pinned(address))) as session,
        session.get(url, allow_redirects=False) as response,
    ):
        body = bytearray()
        while len(body) < MAX_BYTES and (chunk := await response.content.read(MAX_BYTES - len(body))):
            body += chunk
        location = response.headers.get("Location")
        return Response(response.status, bytes(body), response.content_type, response.charset, location)


async def _public_address(url: URL, resolve: Resolver) -> str:
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise ToolError("Only http:// and https:// addresses can be fetched.")
    addresses = await resolve(url.raw_host)
    if not addresses or not all(map(is_public, addresses)):
        raise ToolError(f"{url.raw_host} is not a public address, so it cannot be fetched.")
    return addresses[0]


class _Pinned(AbstractResolver):
    def __init__(self, address: str) -> None:
        self._address = address

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        flags = socket.AI_NUMERICHOST
        return [ResolveResult(hostname=host, host=self._address, port=port, family=family, proto=0, flags=flags)]

    async def close(self) -> None:
        pass
