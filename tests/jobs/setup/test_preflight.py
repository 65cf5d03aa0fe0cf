from unittest import mock

import pytest

import hs_jax
from hs_jax.core.config import settings_of
from hs_jax.jobs.setup import agents, preflight
from tests.support.tasks import write_task

SMALL_STEP = {"train.tasks_per_step": 1, "rollout.group_size": 2}


@pytest.mark.parametrize(
    ("key", "changes", "at_once"),
    [
        ("tasks.train", {}, 64),
        ("tasks.train", SMALL_STEP, None),
        ("tasks.train", SMALL_STEP | {"train.staleness": 2}, 6),
        ("eval.tasks", {}, None),
        ("eval.tasks", {"eval.runs": 3}, 6),
        ("eval.tasks", {"eval.runs": 3, "eval.limit": 1}, None),
    ],
)
def test_only_agents_that_can_run_at_once_count_against_memory(tmp_path, monkeypatch, capsys, key, changes, at_once):
    for name in "ab":
        write_task(tmp_path / name)
    monkeypatch.setattr(preflight, "check_sandbox", mock.Mock())
    monkeypatch.setattr(agents, "is_installed", lambda _: True)
    monkeypatch.setattr(agents, "_check", mock.AsyncMock())
    monkeypatch.setattr(agents, "os", mock.Mock(sysconf=lambda _: 1 << 16, cpu_count=lambda: 1))  # 4 GiB.
    preflight.prepare_arena(settings_of(hs_jax.load_config("base", changes)), None, key, str(tmp_path), "codex")
    said = capsys.readouterr().err
    assert f"{at_once} agent CLIs at once" in said if at_once else not said
