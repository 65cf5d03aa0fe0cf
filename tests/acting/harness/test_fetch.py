"""The guard is tested on a stubbed resolver and transport. Nothing here connects to what it names."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from hs_jax.acting.harness.tools.fetch import WebFetch
from hs_jax.acting.harness.tools.public_web import MAX_BYTES, Response, get_from
from hs_jax.core.errors import ToolError

PUBLIC = "93.184.216.34"
PRIVATE = [
    *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
    *("::1", "fe80::1", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
]


def stubbed(addresses, pages):
    sent = []

    async def resolve(host):
        return addresses[host]

    async def transport(url, address):
        sent.append((str(url), address))
        return pages[str(url)]

    tool = WebFetch(True, None, resolve, transport)
    return lambda url: tool({"url": url}, None), sent


@pytest.mark.parametrize("address", PRIVATE)
async def test_a_private_address_is_refused_at_once_and_after_a_redirect(address):
    addresses = {"good.test": [PUBLIC], "bad.test": [PUBLIC, address]}
    fetch, sent = stubbed(addresses, {"http://good.test/": Response(302, location="http://bad.test/")})
    for url in ("http://bad.test/", "http://good.test/"):
        with pytest.raises(ToolError, match="not a public address"):
            await fetch(url)
    assert sent == [("http://good.test/", PUBLIC)]


async def test_a_page_is_followed_and_reduced_to_its_text():
    html = b"<title>T</title><script>x()</script><p>caf\xe9 &amp; <b>tea</b></p>"
    pages = {
        "http://a.test/": Response(301, location="/b"),
        "http://a.test/b": Response(200, html, "text/html", "latin-1"),
    }
    assert (await stubbed({"a.test": [PUBLIC]}, pages)[0]("http://a.test/")).text == "T\ncafé & tea"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response(302, location="file:///etc/passwd"), "Only http"),
        (Response(302, location="/"), "redirects more than"),
        (Response(302, location="http://]v1.[@"), "could not be fetched"),
        (Response(404), "status 404"),
        (Response(200, b"x", "image/png"), "not text"),
    ],
)
async def test_what_cannot_be_read_is_explained(response, message):
    with pytest.raises(ToolError, match=message):
        await stubbed({"a.test": [PUBLIC]}, {"http://a.test/": response})[0]("http://a.test/")


async def test_the_transport_goes_to_the_checked_address_and_reads_a_bounded_body():
    async def page(request):
        return web.Response(text=request.host + "x" * 2 * MAX_BYTES)

    app = web.Application()
    app.router.add_get("/", page)
    async with TestServer(app, host="127.0.0.1") as server:
        response = await get_from(URL(f"http://never-resolved.test:{server.port}/"), "127.0.0.1")
    assert (response.body[:19], len(response.body)) == (b"never-resolved.test", MAX_BYTES)
