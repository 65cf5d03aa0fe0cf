import json

import pytest

from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.core.errors import UserError
from hs_jax.core.settings import TaskSettings
from tests.support import suites
from tests.support.suites import Moves, attempt, shell
from tests.support.tasks import write_task


def clawgym(folder, seconds):
    entry = json.dumps({"user_query": "Go.", "timeout_seconds": seconds})
    return write_task(folder / "a", other={"data_entry.json": entry})


def pinchbench(folder, seconds):
    task = suites.write_pinchbench(folder) / "tasks/task_code.md"
    task.write_text(task.read_text().replace("---", f"---\ntimeout_seconds: {seconds}", 1))
    return folder


def claw_eval(folder, seconds):
    task = suites.write_claw_eval(folder) / "tasks/T001_mail/task.yaml"
    task.write_text(json.dumps(json.loads(task.read_text()) | {"environment": {"timeout_seconds": seconds}}))
    return folder


@pytest.mark.parametrize("write", [clawgym, pinchbench, claw_eval])
def test_each_format_gives_a_task_its_time_limit(tmp_path, write):
    catalog = Catalog(str(write(tmp_path, 7)), TaskSettings())
    assert catalog.load(next(iter(catalog.entries))).max_seconds == 7
    with pytest.raises(UserError, match="timeout_seconds: Input should be greater than"):
        Catalog(str(write(tmp_path, -1)), TaskSettings()).fingerprint()


@pytest.mark.parametrize(("own", "configured"), [(0.2, 900), (900, 0.2)])
async def test_the_shorter_limit_ends_the_episode(tmp_path, bubblewrap, own, configured):
    policy = Moves(shell("sleep 30"), "Done.")
    episode = await attempt(clawgym(tmp_path, own), policy, {"rollout.max_seconds": configured})
    assert (episode.status, episode.reward) == ("time_limit", 0)
