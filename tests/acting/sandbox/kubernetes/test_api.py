"""Credentials that expire, against a stand-in for the API server."""

import asyncio
import json
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hs_jax.acting.sandbox.kubernetes import api
from hs_jax.core.errors import UserError

PLUGIN = """
import json, pathlib, sys
calls = pathlib.Path(sys.argv[1])
calls.write_text(count := calls.read_text() + "x")
print(json.dumps({"apiVersion": "v1", "kind": "ExecCredential", "status": {"token": count}}))
"""


async def test_requests_that_are_refused_together_fetch_one_new_token(tmp_path, monkeypatch):
    async def answer(request):
        return web.json_response({}, status=401 if request.headers["Authorization"] == "Bearer x" else 200)

    monkeypatch.setattr(api, "PAUSES", (0,))
    (calls := tmp_path / "calls").touch()
    (application := web.Application()).router.add_get("/version", answer)
    async with TestServer(application) as server:
        plugin = {"apiVersion": "v1", "command": sys.executable, "args": ["-Ic", PLUGIN, str(calls)]}
        parts = {"cluster": {"server": str(server.make_url(""))}, "user": {"exec": plugin}}
        parts["context"] = {"cluster": "a", "user": "a"}
        config = {f"{kind}s": [{"name": "a", kind: part}] for kind, part in parts.items()}
        (tmp_path / "config").write_text(json.dumps(config | {"current-context": "a"}))
        client = api.Api("", str(tmp_path / "config"))
        assert await asyncio.gather(*(client.request("GET", "/version") for _ in range(8))) == [{}] * 8
        await client.close()
    assert calls.read_text() == "xx"


async def test_a_broken_kubeconfig_is_named(tmp_path):
    (tmp_path / "config").write_text("[")
    with pytest.raises(UserError, match=f"No cluster is known from {tmp_path}"):
        await api.Api("", str(tmp_path / "config")).connect()
