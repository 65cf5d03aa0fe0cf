"""Routes, from a server's reply to a sample."""

import asyncio
import contextlib

import numpy as np
import pytest

from hs_jax.acting.sglang.client import SglangClient
from hs_jax.acting.sglang.exports import Exports
from hs_jax.acting.sglang.fleet import Fleet
from hs_jax.acting.sglang.probe import Probe
from hs_jax.acting.sglang.replica import Terms
from hs_jax.acting.sglang.routes import Routing, read_routes
from hs_jax.core.errors import EngineError
from hs_jax.core.protocols import SampleRequest
from hs_jax.core.trajectory.routes import UNROUTED, unpack_routes
from tests.support.sglang import KINDS, StandIn, Toy, as_sent

ROUTING, PROMPT = Routing(layers=3, experts=8, per_token=2), (5, 6, 7)
ROUTES = Toy.routes((5, 6, 7, 5))  # Of the prompt and a reply of two tokens.


@pytest.fixture(params=KINDS)
def start(request, tmp_path):
    """Gives a server, a function that samples from it, and the warnings."""

    def start(with_routes=True, routing=ROUTING):
        server, warnings = stack.enter_context(StandIn(Toy(), request.param, with_routes=with_routes)), []
        terms = Terms(200, range(100, 100), Probe([1, 2], None), 60, routing)
        fleet = Fleet([SglangClient(server.url)], Exports(tmp_path, "run", Toy.save), terms, warnings.append)
        stack.callback(fleet.close)
        fleet.publish(1.0, 0)

        def sample(new=2, routes_from=0):
            return asyncio.run(fleet.generate(SampleRequest(PROMPT, new, frozenset(), 1.0, 0, "", routes_from)))

        return server, sample, warnings

    with contextlib.ExitStack() as stack:
        yield start


def sending(routes):
    return lambda reply: reply["meta_info"].update(routed_experts=as_sent(routes))


def changed(at, value):
    routes = ROUTES.copy()
    routes[at] = value
    return routes


def test_a_sample_has_the_routes_that_the_caller_lacks(start):
    _, sample, warnings = start()
    for new, first in [(2, 0), (2, 2), (1, 2), (1, 3)]:
        np.testing.assert_array_equal(unpack_routes(sample(new, first).routes), ROUTES[first : 2 + new])
    assert not warnings


def test_a_server_without_the_flag_serves_on_after_one_warning(start):
    _, sample, warnings = start(with_routes=False)
    assert [(found.ids, found.routes) for found in (sample(), sample())] == [((5, 6), "")] * 2
    (warning,) = warnings
    assert "--enable-return-routed-experts" in warning


def test_a_run_that_replays_none_asks_for_none(start):
    server, sample, warnings = start(routing=None)
    server.faults.append((replies := []).append)
    assert (sample().routes, warnings) == ("", [])
    assert "routed_experts" not in replies[0]["meta_info"]


def test_a_token_with_an_unfilled_layer_is_left_to_the_trainer_after_one_warning(start):
    server, sample, warnings = start()
    server.faults += [sending(changed((1, 2), 0)), sending(changed((1, 0, 1), -1))]
    for _ in range(2):
        np.testing.assert_array_equal(unpack_routes(sample().routes), changed(1, UNROUTED))
    (warning,) = warnings
    assert "no experts for some tokens" in warning


def test_faulty_routes_are_asked_for_again_and_then_named(start):
    server, sample, _ = start()
    server.faults.append(sending(ROUTES[1:]))
    np.testing.assert_array_equal(unpack_routes(sample().routes), ROUTES)
    server.faults += [sending(ROUTES[1:])] * 4
    with pytest.raises(EngineError, match=r"faulty routes.*train\.replay_routes"):
        sample()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (as_sent(ROUTES[:, :2]), "not 4 tokens of 3 layers"),
        ("", "take 0 bytes"),
        (as_sent(changed((3, 2, 1), 8)), "expert 8"),
        (as_sent(changed((0, 0, 0), -2)), "expert -2"),
        (as_sent(changed((2, 1), 4)), "twice"),
        ("?" + as_sent(ROUTES), "base64"),
    ],
    ids=["layers", "empty", "above", "below", "twice", "text"],
)
def test_routes_that_do_not_fit_the_model_are_refused(sent, cause):
    with pytest.raises(ValueError, match=cause):
        read_routes(sent, ROUTING, 0, 4)


def test_with_one_expert_a_token_zero_is_a_choice():
    assert read_routes(as_sent([0, 0, 0]), Routing(3, 8, 1), 0, 1).tolist() == [[[0], [0], [0]]]
