"""Two servers with the trainer's weights, of which one goes wrong after a reply's fourth token."""

from contextlib import closing

import pytest

from hs_jax.core.errors import EngineError
from tests.support.runs import metrics
from tests.support.sglang import Embedded, StandIn

pytestmark = pytest.mark.ci


def spoil(reply):
    for row in reply["meta_info"]["output_token_logprobs"][4:]:
        row[0] -= 0.4


@pytest.fixture
def servers(brief_model):
    with (
        closing(Embedded(brief_model, 4200)) as first,
        closing(Embedded(brief_model, 4200)) as second,
        StandIn(first, "jax") as good,
        StandIn(second, "jax") as bad,
    ):
        bad.faults = [spoil] * 100
        yield good, bad


def test_in_float32_the_run_stops_names_that_server_and_keeps_nothing_of_the_step(train, servers, tmp_path):
    good, bad = servers
    with pytest.raises(EngineError, match=f"Step 1: {bad.url} sampled.*logprob_gap_max is 0.4"):
        train(tmp_path, {"sglang.servers": f"{good.url},{bad.url}", "train.steps": 1})
    assert good.requests and not any((tmp_path / "checkpoints").glob("[0-9]*"))


def test_a_server_that_says_it_rounds_may_differ(train, servers, tmp_path):
    servers[1].info = {"dtype": "bfloat16"}
    (row,) = metrics(train(tmp_path, {"sglang.servers": servers[1].url, "train.steps": 1}))
    assert row["logprob_gap_max"] == pytest.approx(0.4, abs=1e-3)
