"""The fleet against both kinds of stand-in, with a toy model and every fault that a server can have."""

import asyncio
import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from hs_jax.acting.sglang import client, replica
from hs_jax.acting.sglang.client import SglangClient
from hs_jax.acting.sglang.exports import COMMIT_MARKER, Exports
from hs_jax.acting.sglang.fleet import Fleet
from hs_jax.acting.sglang.probe import Probe
from hs_jax.acting.sglang.replica import Terms
from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.protocols import SampleRequest
from tests.support.processes import wait_until
from tests.support.sglang import KINDS, StandIn, Toy

SPARE = range(100, 104)


class Rig:
    """A fleet, its servers, and a trainer whose weights at version v are v + 1."""

    def __init__(self, stack, kind, folder):
        self.stack, self.kind, self.folder, self.warnings = stack, kind, folder, []

    def server(self, engine=None, **options):
        return self.stack.enter_context(StandIn(engine or Toy(), self.kind, spare_ids=SPARE, **options))

    def open(self, *servers, seconds=60, routing=None):
        terms = Terms(200, SPARE, Probe([1, 2, 3], lambda ids: [-self.weights] * 2), seconds, routing)
        clients, exports = [SglangClient(server.url) for server in servers], Exports(self.folder, "run", Toy.save)
        self.fleet = self.stack.enter_context(contextlib.closing(Fleet(clients, exports, terms, self.warnings.append)))

    def start(self, count, seconds=60):
        self.open(*(servers := [self.server() for _ in range(count)]), seconds=seconds)
        self.publish(0)
        return servers

    def publish(self, version):
        self.weights = version + 1.0
        self.fleet.publish(self.weights, version)

    def ask(self, group="", new=3, stop=()):
        """A future, from an event loop in another thread."""
        request = SampleRequest((5, 6, 7), new, frozenset(stop), 1.0, 0, group)
        pool = ThreadPoolExecutor(1)
        self.stack.callback(pool.shutdown, wait=False)
        return pool.submit(lambda: asyncio.run(self.fleet.generate(request)))

    def version_of(self, future):
        sample = future.result(60)
        assert set(sample.logprobs) == {-1.0 - sample.weight_version}
        return sample.weight_version

    def restart(self, server):
        server.__exit__()
        return self.server(port=server.port)

    def wait_for(self, words):
        wait_until(lambda: any(words in warning for warning in self.warnings), 60)


@pytest.fixture(params=KINDS)
def rig(request, tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "CHECK_SECONDS", 0.02)
    with contextlib.ExitStack() as stack:
        yield Rig(stack, request.param, tmp_path)


@pytest.fixture
def no_health_checks(rig, monkeypatch):
    monkeypatch.setattr(replica, "CHECK_SECONDS", 600)


def test_long_replies_and_stop_tokens_arrive_whole_and_without_spare_ids(rig):
    rig.start(1)
    long = rig.ask(new=105).result()
    assert (long.ids, long.logprobs) == ((5, 6, 7) * 35, (-1.0,) * 105)
    assert rig.ask(stop=[6]).result().ids == rig.ask(new=2, stop=[6]).result().ids == (5, 6)


def test_groups_spread_out_and_each_stays_on_one_server(rig):
    servers = rig.start(3)
    for group in "abcdefbbfadcea":
        rig.ask(group).result()
    assert sorted(sorted({request.group for request in s.requests}) for s in servers) == [[*"ad"], [*"be"], [*"cf"]]


def test_an_update_leaves_no_stale_cache_and_no_old_export(rig, no_health_checks):
    (server,) = rig.start(1)
    assert rig.version_of(rig.ask()) == 0
    server.paths.clear()
    rig.publish(4)
    steps = ["pause_generation", "update_weights_from_disk", "flush_cache", "continue_generation", "generate"]
    assert [path for path in dict.fromkeys(server.paths) if path in steps] == steps
    assert rig.version_of(rig.ask()) == 4
    (export,) = rig.folder.iterdir()
    assert json.loads((export / COMMIT_MARKER).read_text()) == {"weights": 3}
    rig.fleet.close()
    assert not any(rig.folder.iterdir())


def test_a_killed_runs_exports_are_removed_but_not_another_runs(rig):
    killed, others = (Exports(rig.folder, owner, Toy.save).write(0, "3") for owner in ("run", "other run"))
    rig.start(1)
    assert others.exists()
    assert not killed.exists()


def test_requests_in_flight_outlast_more_updates_than_they_have_retries(rig):
    servers = rig.start(2)
    for server in servers:
        server.engine.go.clear()
    futures = [rig.ask(group) for group in "abab"]
    for version in range(1, 8):
        wait_until(lambda: sum(server.engine.running for server in servers) == 4, 60)
        rig.publish(version)
    for server in servers:
        server.engine.go.set()
    assert [rig.version_of(future) for future in futures] == [7] * 4
    assert not rig.warnings


def test_a_killed_servers_requests_move_and_it_rejoins_with_the_current_weights(rig):
    first, second = rig.start(2)
    first.engine.go.clear()
    future = rig.ask("a")
    wait_until(lambda: first.engine.running, 60)
    first.__exit__()
    assert rig.version_of(future) == 0
    rig.publish(1)
    first = rig.restart(first)
    rig.wait_for("now serves")
    second.__exit__()
    assert rig.version_of(rig.ask("a")) == 1
    assert len(first.requests) == 1


def test_a_silent_restart_is_noticed_from_the_reply(rig, no_health_checks):
    server = rig.restart(rig.start(1)[0])
    assert rig.version_of(rig.ask()) == 0
    assert len(server.requests) == 2


def test_a_silent_restart_is_noticed_while_idle(rig):
    server = rig.restart(rig.start(1)[0])
    wait_until(lambda: server.engine.weights == 1.0, 60)
    assert not server.requests


def test_a_server_that_hangs_loses_its_requests(rig):
    first, second = rig.start(2)
    first.engine.go.clear()
    future = rig.ask()
    wait_until(lambda: first.engine.running, 60)
    first.healthy = False
    assert rig.version_of(future) == 0
    assert len(second.requests) == 1


def test_a_cancel_aborts_the_request(rig):
    (server,) = rig.start(1)
    server.engine.go.clear()
    server.aborted.clear()

    async def cancelled():
        task = asyncio.create_task(rig.fleet.generate(SampleRequest((5,), 3, frozenset(), 1.0, 0)))
        await asyncio.to_thread(wait_until, lambda: server.engine.running, 60)
        task.cancel()

    asyncio.run(cancelled())
    wait_until(lambda: any(server.aborted) and not server.engine.running, 60)


def rows(reply):
    return reply["meta_info"]["output_token_logprobs"]


def sampling(token):
    def fault(reply):
        reply["output_ids"][0] = rows(reply)[0][1] = token

    return fault


FAULTS = {
    "differ": lambda reply: rows(reply).reverse(),
    "ids differ": lambda reply: rows(reply).pop(0),
    "has 4 ids": lambda reply: reply["output_ids"].append(5),
    "finite": lambda reply: rows(reply)[0].__setitem__(0, float("nan")),
    "valid number": lambda reply: rows(reply)[0].__setitem__(0, None),
    "tokenizer does not have": sampling(SPARE[0]),
    "before its limit": lambda reply: (reply["output_ids"].pop(), rows(reply).pop()),
    "has weights None": lambda reply: reply["meta_info"].pop("weight_version"),
    "aborted": lambda reply: reply["meta_info"].update(finish_reason={"type": "abort"}),
    "faulty reply": lambda reply: web.Response(text="<html>"),
    "status 500": lambda reply: web.Response(status=500),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_faulty_reply_is_never_used_and_retries_are_bounded(rig, complaint):
    (server,) = rig.start(1)
    server.faults = [FAULTS[complaint]] * (2 * client.RETRIES + 1)
    with pytest.raises(EngineError, match=complaint) as raised:
        rig.ask().result()
    assert raised.type is EngineError  # An episode's status depends on that.
    assert rig.ask().result().ids == (5, 6, 7)
    assert not server.faults


def test_a_refused_request_is_not_sent_again(rig):
    rig.open(server := rig.server(context=300))
    rig.publish(0)
    with pytest.raises(EngineError, match="context length"):
        rig.ask(new=400).result()
    assert server.paths.count("generate") == 2  # With the probe.


class Rounding(Toy):
    error = 0.0

    def score(self, ids):
        return [logprob + self.error for logprob in super().score(ids)]


@pytest.mark.parametrize(("at_start", "later", "passes"), [(0.03, 0.1, True), (1e-6, 0.1, False), (0.03, 0.5, False)])
def test_the_probes_tolerance_is_calibrated_at_the_start(rig, at_start, later, passes):
    doubtful, sound = rig.server(Rounding()), rig.server(Rounding())
    doubtful.engine.error = sound.engine.error = at_start
    rig.open(doubtful, sound)
    rig.publish(0)
    doubtful.engine.error = later
    rig.publish(1)
    assert [rig.version_of(rig.ask(group)) for group in "ab"] == [1, 1]
    assert bool(doubtful.requests) == passes
    assert any("failed the probe" in warning for warning in rig.warnings) != passes


def test_a_server_that_fails_to_load_does_not_serve_until_it_has(rig):
    first, _ = rig.start(2)
    first.engine.load = lambda folder: 1 / 0
    rig.publish(1)
    assert [rig.version_of(rig.ask(group)) for group in "ab"] == [1, 1]
    assert not first.requests
    del first.engine.load
    rig.wait_for("now serves")
    assert rig.version_of(rig.ask("c")) == 1
    assert first.requests


def test_a_slow_rejoin_holds_up_no_update_and_keeps_its_export(rig):
    first, _ = rig.start(2)
    first.__exit__()
    rig.wait_for("left out")
    loading, go_on, engine = threading.Event(), threading.Event(), Toy()
    engine.load = lambda folder: (loading.set(), go_on.wait(60), Toy.load(engine, folder))
    rig.server(engine, port=first.port)
    assert loading.wait(60)
    rig.publish(1)
    assert len(list(rig.folder.iterdir())) == 2
    go_on.set()
    wait_until(lambda: engine.weights == 2.0, 60)


@pytest.mark.parametrize("advice", ["HS_JAX_TOKEN", "context-length=208", "sglang_jax_server.py", "failed the probe"])
def test_a_server_that_was_started_wrongly_is_named_at_once(rig, advice):
    server = rig.server(**{"HS_JAX_TOKEN": {"token": "x"}, "context-length=208": {"context": 200}}.get(advice, {}))
    if advice == "sglang_jax_server.py":
        server._on_model_info = None
    server.engine.load = lambda folder: None  # It keeps its initial weights.
    rig.open(server)
    with pytest.raises(UserError, match=f"(?s)No server can be used.*{advice}"):
        rig.publish(0)


def test_the_start_waits_for_a_late_server(rig):
    rig.open(server := rig.server())
    server.__exit__()
    with ThreadPoolExecutor(1) as pool:
        published = pool.submit(rig.publish, 0)
        rig.wait_for("left out")
        rig.restart(server)
        published.result(60)
    assert rig.version_of(rig.ask()) == 0


def test_a_server_that_a_killed_trainer_left_paused_is_used(rig):
    rig.open(server := rig.server())
    asyncio.run(SglangClient(server.url).call("/pause_generation", {"mode": "abort"}))
    rig.publish(0)
    assert rig.version_of(rig.ask()) == 0


def test_with_no_server_the_wait_ends_at_the_start(rig):
    rig.open(server := rig.server(), seconds=0.05)
    server.__exit__()
    with pytest.raises(UserError, match=r"sglang\.servers: No server was ready in sglang\.seconds"):
        rig.publish(0)


def test_with_no_server_the_wait_ends_in_mid_run(rig, monkeypatch):
    (server,) = rig.start(1)
    server.__exit__()
    monkeypatch.setattr(
        "hs_jax.acting.sglang.fleet.time", type("Fast", (), {"monotonic": lambda: time.monotonic() * 1000})
    )
    with pytest.raises(EngineError, match=f"(?s)No server was ready.*{server.url}"):
        rig.ask().result(60)
    with pytest.raises(EngineError, match="No server was ready"):
        rig.publish(1)


def test_closing_ends_the_requests_in_flight(rig):
    (server,) = rig.start(1)
    server.engine.go.clear()
    future = rig.ask()
    wait_until(lambda: server.engine.running, 60)
    rig.fleet.close()
    for ended in (future, rig.ask()):
        with pytest.raises(EngineError, match="closed"):
            ended.result(60)


def test_a_server_without_an_admin_key_is_told_how_to_get_one(rig):
    server = rig.server()
    server.has_admin_key = False
    rig.open(server)
    with pytest.raises(UserError, match="SGLANG_ADMIN_API_KEY"):
        rig.publish(0)
