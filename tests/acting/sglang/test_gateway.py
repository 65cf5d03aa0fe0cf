"""Any engine behind a gateway is the same engine to a client."""

import asyncio
import pickle
import threading

import numpy as np
import pytest

from hs_jax.acting.sglang.client import SglangClient
from hs_jax.acting.sglang.gateway import serve_engine
from hs_jax.core.errors import ContextOverflowError, EngineError, UserError
from hs_jax.core.protocols import Sample, SampleRequest
from hs_jax.core.trajectory.routes import pack_routes

REQUEST = SampleRequest((5, 6, 7), 3, frozenset({2, 9}), 0.7, 2**63 - 25, "tâche/1 S0 3", routes_from=2)
SAMPLE = Sample((4, 4, 9), (-0.1, -1e-30, -17.123456789012345), 12, pack_routes(np.arange(12).reshape(3, 2, 2)))


class Fixed:
    def __init__(self, outcome):
        self.outcome, self.requests = outcome, []

    async def generate(self, request):
        self.requests.append(request)
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


def test_requests_and_samples_arrive_exactly_from_any_event_loop():
    with serve_engine(engine := Fixed(SAMPLE), token="secret") as url:
        client = pickle.loads(pickle.dumps(SglangClient(url, "secret")))
        assert [asyncio.run(client.generate(REQUEST)) for _ in range(2)] == [SAMPLE] * 2
    assert engine.requests == [REQUEST] * 2
    assert "secret" not in repr(client)


@pytest.mark.parametrize("error", [EngineError("no weights"), ContextOverflowError("no room")])
async def test_an_engines_error_keeps_its_kind_and_is_not_tried_again(error):
    with serve_engine(engine := Fixed(error)) as url, pytest.raises(Exception, match=str(error)) as raised:
        await SglangClient(url).generate(REQUEST)
    assert raised.type is type(error)
    assert len(engine.requests) == 1


async def test_a_cancel_reaches_the_engine():
    started, ended = threading.Event(), threading.Event()

    class Endless:
        async def generate(self, request):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

    with serve_engine(Endless()) as url:
        task = asyncio.create_task(SglangClient(url).generate(REQUEST))
        assert await asyncio.to_thread(started.wait, 60)
        task.cancel()
        assert await asyncio.to_thread(ended.wait, 60)
        await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("token", ["", "wrong"])
async def test_the_token_is_enforced(token):
    with serve_engine(engine := Fixed(SAMPLE), token="secret") as url, pytest.raises(EngineError, match="401"):
        await SglangClient(url, token).generate(REQUEST)
    assert not engine.requests


def test_beyond_loopback_both_ends_need_a_token():
    with pytest.raises(UserError, match="HS_JAX_TOKEN"), serve_engine(Fixed(SAMPLE), host="server.invalid"):
        pass
    with pytest.raises(UserError, match="HS_JAX_TOKEN"):
        SglangClient("http://server.invalid:30000")
