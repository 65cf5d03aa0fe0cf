"""How the `sglang` keys are checked, and that they belong to a machine rather than to a run."""

import pytest

from hs_jax.core.errors import UserError
from hs_jax.jobs.setup.loading import load_on_host, make_engine
from hs_jax.jobs.setup.models import locate_model
from hs_jax.jobs.setup.policy import acting_config_of
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.writer import Workdir
from tests.support.scripted import settings_with

LOCAL = {"model.path": "nano", "sglang.servers": "http://127.0.0.1:30000"}


@pytest.mark.parametrize(
    ("changes", "workdir", "advice"),
    [
        ({}, "gs://bucket/run", "gcsfuse"),
        ({"sglang.exports": "gs://bucket/exports"}, "run", "gcsfuse"),
        ({"sglang.servers": "127.0.0.1:30000"}, "run", "not a URL"),
        ({"sglang.servers": "http://server.invalid:30000"}, "run", "HS_JAX_TOKEN"),
        ({"sglang.servers": "http://user:secret@127.0.0.1"}, "run", "credential"),
        ({"engine.plugin": "mine.py:engine"}, "run", "engine.plugin"),
    ],
)
def test_a_mistake_is_named_before_any_server_is_called(changes, workdir, advice, monkeypatch):
    monkeypatch.delenv("HS_JAX_TOKEN", raising=False)
    settings = settings_with(LOCAL | changes)
    with pytest.raises(UserError, match=advice):
        make_engine(settings, locate_model(settings.model), Workdir(workdir))


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    settings = settings_with(LOCAL | {"sglang.exports": str(tmp_path / "file")})
    engine = make_engine(settings, model := locate_model(settings.model), Workdir(tmp_path))
    with pytest.raises(UserError, match=r"sglang\.exports"):
        engine.publish(load_on_host(model), 0)
    engine.close()


def test_servers_may_change_on_resume_and_an_evaluation_does_not_inherit_them(tmp_path):
    workdir = Workdir(tmp_path)
    workdir.write_record(RunRecord.of("train", settings_with(LOCAL), {}))
    workdir.metrics.write_text('{"step": 1}\n')
    workdir.check_same_run(RunRecord.of("train", settings_with({"model.path": "nano"}), {}))
    inherited = acting_config_of(str(tmp_path))
    assert "engine.max_batch" in inherited
    assert not any(key.startswith("sglang.") for key in inherited)
