"""A full disk, torn lines and torn checkpoints, for each thing that writes."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import shutil
import subprocess
import threading
from unittest import mock

import aiohttp
import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hs_jax
from hs_jax.cli.main import main
from hs_jax.core.errors import UserError
from hs_jax.core.files.logs import write_whole
from hs_jax.core.settings import CheckpointSettings, MeshSettings, SftSettings
from hs_jax.jobs.setup.checkpoints import Checkpoints
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.training.examples import read_examples
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.model.sharding import make_mesh
from hs_jax.learning.update.state import abstract_state
from hs_jax.workdir.metrics_log import MetricsLog
from hs_jax.workdir.results import ResultLog, read_results
from hs_jax.workdir.writer import Workdir
from tests.support.endpoint import completion, serving
from tests.support.plugins import LookingEngine
from tests.support.proxy import chat_completions, served
from tests.support.runs import HS_JAX, flags, metrics
from tests.support.workdirs import episode, write_config, write_results

FULL = "No space left on device. What was stored before is whole"
LONG = "x" * 9000  # More than the room in a file's last page.


def tear(path, lost=20):
    path.write_bytes(path.read_bytes()[:-lost])


async def reward(url, key):
    async with aiohttp.request("POST", f"{url}/v1/reward", json={"reward": 1}, headers={"x-api-key": key}) as answer:
        return answer.status, await answer.text()


# A full disk


def test_a_file_that_does_not_fit_leaves_the_old_one_and_takes_no_room(disk):
    write_whole(path := disk.path / "run" / "a", ["old"])
    disk.fill(leaving=4096)
    with pytest.raises(UserError, match=f"{path}: {FULL}"):
        write_whole(path, [LONG])
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("a", "old")]


def test_an_evaluation_stops_at_a_full_disk_and_resumes_without_room_for_a_copy(disk, audit, capsys):
    run, requests = disk.path / "run", itertools.count()

    def answer(body):
        if next(requests) == 3:  # After the probe and two episodes.
            disk.fill()
        return completion(LONG * 20)

    with serving(answer) as (url, _):
        assert main(audit(url, run, "--runs=3")) == 2
        assert FULL in capsys.readouterr().err
        stored = (run / "episodes" / "episodes.jsonl").read_text()
        assert [json.loads(line)["rollout"] for line in stored.splitlines()] == [0, 1]
        disk.fill(leaving=len(stored) * 3 // 4)
        assert main(audit(url, run, "--runs=3")) == 0
    assert [one.rollout for one in hs_jax.read_episodes(run)] == [0, 1, 2]


async def test_a_server_keeps_an_episode_open_until_there_is_room_for_it(disk, tiny_model, capsys):
    async with served(tiny_model, LookingEngine(tiny_model), disk.path) as (url, recorder):
        for key in "abc":
            await chat_completions(url, key, stream=False)
        assert (await reward(url, "a"))[0] == 200
        disk.fill()
        status, text = await reward(url, "b")
        assert (status, FULL in text) == (507, True)
        with pytest.raises(UserError, match=FULL):
            recorder.store_the_rest()
        assert "2 open episodes" in capsys.readouterr().err
        disk.make_room()
        assert (await reward(url, "b"))[0] == 200
    assert [(one.rollout, one.reward) for one in hs_jax.read_episodes(disk.path)] == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("row", "file", "steps"),
    [({"text": LONG}, "metrics.jsonl", [1]), ({f"{n}": 1 for n in range(300)}, "tensorboard", [1, 2])],
    ids=["metrics", "events"],
)
def test_the_metrics_stay_whole_on_a_full_disk(disk, row, file, steps):
    with contextlib.closing(MetricsLog(disk.path / "metrics.jsonl", disk.path / "tensorboard", 0)) as log:
        log.write({"step": 1})
        disk.fill()
        with pytest.raises(UserError, match=f"{file}: {FULL}"):
            log.write({"step": 2} | row)
    assert [row["step"] for row in metrics(disk.path)] == steps


def test_any_command_explains_a_full_disk(disk, capsys):
    disk.fill()
    assert main(["tasks", "write", "builtin:test", str(disk.path / "tasks")]) == 2
    assert "No space left on device" in capsys.readouterr().err


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.EFBIG])
def test_any_command_explains_a_file_that_the_system_refuses(monkeypatch, capsys, number):
    monkeypatch.setattr("hs_jax.cli.commands.doctor", mock.Mock(side_effect=OSError(number, "Refused", "run/a")))
    assert (main(["doctor"]), capsys.readouterr().err) == (2, "hs-jax: Cannot use run/a: Refused.\n")


# Torn lines


@pytest.mark.parametrize(("lost", "kept"), [(20, ["a"]), (1, ["a", "b"])], ids=["half a line", "only its end"])
def test_a_torn_episode_is_left_out_by_readers_and_cut_off_by_the_next_writer(tmp_path, lost, kept):
    write_results(tmp_path, [episode(task, "base", 1.0) for task in "ab"])
    tear(tmp_path / "episodes" / "episodes.jsonl", lost)
    tear(tmp_path / "results.jsonl")
    assert [one.task for one in hs_jax.read_episodes(tmp_path)] == kept
    assert read_examples(SftSettings(data=str(tmp_path))).tasks == set(kept)
    ResultLog(tmp_path, ()).add(episode("c", "base", 1.0))
    assert [one.task for one in hs_jax.read_episodes(tmp_path)] == [*kept, "c"]
    assert [cell.task for cell in read_results(tmp_path)] == [*kept, "c"]


def test_a_users_file_that_is_cut_off_and_damage_before_the_last_line_are_errors(tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"messages": [{"role": "us')
    with pytest.raises(UserError, match=r"chats\.jsonl, line 1"):
        read_examples(SftSettings(data=str(tmp_path / "chats.jsonl")))
    log = write_results(tmp_path, [episode("a", "base", 1.0)]) / "episodes" / "episodes.jsonl"
    log.write_text(damaged := f'{{"format_version":1,\n{log.read_text()}')
    with pytest.raises(UserError, match="line 1 is damaged"):
        ResultLog(tmp_path, ())
    assert log.read_text() == damaged


async def test_a_server_goes_on_after_a_torn_line(tiny_model, tmp_path):
    write_results(tmp_path, [episode(task, "base", 1.0) for task in "ab"])
    tear(tmp_path / "episodes" / "episodes.jsonl")
    async with served(tiny_model, LookingEngine(tiny_model), tmp_path / "episodes") as (url, _):
        await chat_completions(url, "key", stream=False)
        await reward(url, "key")
    assert [one.task for one in hs_jax.read_episodes(tmp_path)] == ["a", "episode-1"]


def test_a_resume_drops_later_steps_and_a_torn_line_from_metrics_and_events(tmp_path):
    for trained, steps in [(0, (1, 2, 3)), (1, (2,))]:
        with contextlib.closing(MetricsLog(tmp_path / "metrics.jsonl", tmp_path / "tensorboard", trained)) as log:
            for step in steps:
                log.write({"step": step, "start": trained})
        if not trained:
            tear(tmp_path / "metrics.jsonl")
            (first,) = (tmp_path / "tensorboard").iterdir()
            first.rename(first.with_name("events.out.tfevents.0"))  # Files are named by the second.
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("start")
    assert [(row["step"], row["start"]) for row in metrics(tmp_path)] == [(1, 0), (2, 1)]
    assert [(event.step, event.value) for event in events] == [(1, 0), (2, 1)]


@pytest.mark.parametrize("trained", [0, 1])
def test_the_first_evaluation_is_kept_only_once_there_is_a_checkpoint(tmp_path, trained):
    workdir = Workdir(write_config(tmp_path, "train"))
    write_results(workdir.evaluation_of(0), [episode("a", "base", 1.0)])
    workdir.forget_after(trained)
    assert len(read_results(workdir.evaluation_of(0))) == trained


# Checkpoints


@pytest.fixture(scope="module")
def states(tiny_model):
    architecture, random = read_architecture(tiny_model), np.random.default_rng(0)
    like = abstract_state(architecture, make_mesh(MeshSettings(), architecture, jax.devices()[:1]))
    return {"policy": jax.tree.map(lambda x: jax.device_put(random.random(x.shape).astype(x.dtype), x.sharding), like)}


def save(folder, states, *steps):
    with contextlib.closing(Checkpoints(folder, CheckpointSettings())) as checkpoints:
        for step in steps:
            checkpoints.save(step, states, f"after {step}")


def restore(folder, states, step):
    with contextlib.closing(Checkpoints(folder, CheckpointSettings())) as checkpoints:
        restored, scheduler = checkpoints.restore(step, states)
    jax.tree.map(np.testing.assert_array_equal, restored, states)
    return scheduler


@pytest.fixture(scope="module")
def saved(states, tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("saved") / "checkpoints", states, 1)
    return folder


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_checkpoint_that_does_not_fit_is_removed_and_the_one_before_stays(disk, states, saved, room, caplog):
    folder = shutil.copytree(saved, disk.path / "checkpoints")
    disk.fill(leaving=room)
    with pytest.raises(UserError, match=FULL):
        save(folder, states, 2)
    # A write that was under way may make its folder again, but not this file.
    assert [path.parent.name for path in folder.glob("*/_CHECKPOINT_METADATA")] == ["1"]
    assert not [record for record in caplog.records if record.exc_info]
    assert restore(folder, states, 1) == "after 1"


@pytest.mark.parametrize("slow", [0, 1])
def test_no_writer_outlives_a_save_that_failed(disk, states, saved, monkeypatch, slow):
    """One that did would print a traceback as the process exits. The weights have one, and the optimiser another."""
    writers, to_thread = [], asyncio.to_thread

    async def one_is_late(*args, **kwargs):
        if (thread := threading.current_thread()).name == "write_metadata_after_commits" and thread not in writers:
            writers.append(thread)
            await asyncio.sleep(1 if writers.index(thread) == slow else 0)
        return await to_thread(*args, **kwargs)

    monkeypatch.setattr(asyncio, "to_thread", one_is_late)
    folder = shutil.copytree(saved, disk.path / "checkpoints")
    disk.fill(leaving=40_000)
    with pytest.raises(UserError, match=FULL):
        save(folder, states, 2)
    assert [thread.is_alive() for thread in writers] == [False, False]


def test_an_unfinished_checkpoint_is_never_used_and_gives_way(tmp_path, states, saved):
    folder = shutil.copytree(saved, tmp_path / "checkpoints")
    shutil.copytree(folder / "1" / "params", folder / "2.orbax-checkpoint-tmp" / "params")
    assert Workdir(tmp_path).kept_steps() == [1]
    save(folder, states, 2)
    assert sorted(path.name for path in folder.iterdir()) == ["1", "2"]


@pytest.mark.parametrize("damaged", ["params/**/d/*", "**/*"], ids=["arrays", "every file"])
def test_a_damaged_checkpoint_is_named_and_left_and_spoils_no_other(tmp_path, states, saved, damaged):
    folder = shutil.copytree(saved, tmp_path / "checkpoints")
    for file in list(shutil.copytree(folder / "1", folder / "2").glob(damaged)):
        if file.is_file():
            tear(file, file.stat().st_size // 2 + 1)
    with pytest.raises(UserError, match=f"(?s){folder}/2 cannot be read.*move it out"):
        restore(folder, states, 2)
    assert Workdir(tmp_path).kept_steps() == [1, 2]
    assert restore(folder, states, 1) == "after 1"


def test_half_a_copy_of_a_checkpoint_is_named_when_a_run_starts_from_it(tmp_path):
    (tmp_path / "checkpoints" / "1").mkdir(parents=True)
    with pytest.raises(UserError, match="checkpoints/1 is incomplete"):
        Model(str(tmp_path), tmp_path, Workdir(tmp_path), 1).fingerprint()


@pytest.mark.parametrize("limit", ["room", "file size"])
@pytest.mark.ci
def test_a_checkpoint_that_cannot_be_written_is_one_line(bubblewrap, tmp_path, limit):
    (chats := tmp_path / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    (small := tmp_path / "disk").mkdir()
    limited = {
        "room": ["bwrap", "--unshare-user", "--dev-bind", "/", "/", "--size", "1000000", "--tmpfs", small],
        "file size": ["prlimit", "--fsize=200000"],
    }
    config = {"model.path": "nano", "sft.data": chats, "sft.batch_size": 1, "train.steps": 1}
    config["optimizer.learning_rate"] = 1e-5  # The default would add a line of advice.
    command = [*limited[limit], *HS_JAX, "sft", f"--workdir={small}/run", *flags(config)]
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "999"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    *before, stopped, last = (line for line in run.stderr.splitlines() if "compiling" not in line.lower())
    assert (run.returncode, len(before)) == (2, 2), run.stderr
    assert stopped.startswith("Stopped. No checkpoint was saved")
    assert last.startswith(f"hs-jax: Cannot write to {small}/run/checkpoints")
