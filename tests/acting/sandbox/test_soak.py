"""1,000 real episodes, 128 at a time, in a process that has only the 1,024 descriptors of a usual login."""

import asyncio
import ctypes
import dataclasses
import gc
import json
import os
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from hs_jax.acting.rollout.episode import run_episode
from hs_jax.acting.rollout.pool import map_concurrently
from tests.support.agents import write_tiny_agent
from tests.support.processes import children, count_descriptors, processes_with, unique_seconds
from tests.support.scripted import ScriptedEngine, bash, call, episode_spec
from tests.support.tasks import write_task

ROUNDS, EPISODES, AT_ONCE = 4, 250, 128
PR_SET_CHILD_SUBREAPER = 36


class Crowd:
    """An engine that holds the first episodes back until all of them are running."""

    def __init__(self, engine):
        self.engine, self.calls, self.full = engine, 0, asyncio.Event()

    async def generate(self, request):
        self.calls += 1
        if self.calls == AT_ONCE:
            self.full.set()
        await asyncio.wait_for(self.full.wait(), 600)
        self.engine.prompts.clear()
        return await self.engine.generate(request)


def soak(model, folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # So that an orphan would count among our children.
    mark, agent = unique_seconds(), write_tiny_agent(folder)
    work = f"echo 42 > answer.txt; seq 100; setsid sleep {mark} >/dev/null 2>&1 &"
    first_replies = {
        "[plain]": bash(work),
        "[agent]": call("bash", cmd=work),
        "[limit]": bash(f"{work} head -c 9M /dev/zero > big"),
    }

    def reply(prompt):
        return "Done." if "</tool_response>" in prompt else next(v for k, v in first_replies.items() if k in prompt)

    overrides = {"sandbox.disk_mb": 4, "rollout.max_seconds": 3600, "tasks.grader_seconds": 600}
    plain, by_agent, limit = (
        episode_spec(model, write_task(folder / str(index), kind), harness, overrides)
        for index, (kind, harness) in enumerate(zip(first_replies, ["S0T0O0C0W0", agent, "S0T0O0C0W0"], strict=True))
    )
    specs = [dataclasses.replace(spec, seed=n) for n, spec in enumerate([plain, by_agent] * 2 + [limit])]
    scripted = ScriptedEngine(model, reply)

    async def one_round():
        engine = Crowd(scripted)

        async def outcome(spec):
            episode = await run_episode(spec, engine)
            return f"{episode.status} {episode.reward} {episode.error}".strip()

        return await map_concurrently(outcome, specs * (EPISODES // len(specs)), AT_ONCE)

    def state():
        return {
            "processes": [*children(), *processes_with(mark)],
            "descriptors": count_descriptors(),
            "mounts": Path("/proc/self/mounts").read_text(),
            "files": sorted(map(str, folder.rglob("*"))),
        }

    before, outcomes, states, megabytes, objects = state(), Counter(), [], [], []
    for _ in range(ROUNDS):
        outcomes.update(asyncio.run(one_round()))
        states.append(state())  # Before the collector could close what was left open.
        gc.collect()
        megabytes.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20)
        objects.append(sum(str(type(item).__module__).startswith("hs_jax") for item in gc.get_objects()))
    return {"before": before, "states": states, "outcomes": outcomes, "megabytes": megabytes, "objects": objects}


@pytest.mark.full
def test_a_thousand_episodes_leave_nothing_behind(tiny_model, tmp_path, bubblewrap):
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, __file__, tiny_model, tmp_path]
    found = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))
    print({key: found[key] for key in ("outcomes", "megabytes", "objects")})
    assert found["outcomes"] == {"completed 1.0": 800, "disk_limit 1.0": 200}
    assert found["before"]["processes"] == []
    assert found["states"] == [found["before"]] * ROUNDS
    # The first round fills caches and the allocator's pools.
    assert found["megabytes"][-1] - found["megabytes"][0] < 25
    assert found["objects"][-1] == found["objects"][0]


if __name__ == "__main__":
    print(json.dumps(soak(*map(Path, sys.argv[1:]))))
