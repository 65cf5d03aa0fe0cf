"""Harbor tasks in real containers."""

import json
from unittest import mock

import pytest

from hs_jax import read_episodes
from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.acting.sandbox import images
from hs_jax.cli.main import main
from hs_jax.core.design.sets import SETS
from hs_jax.core.trajectory.episode import Status
from hs_jax.jobs.evaluation import collect
from tests.acting.harness.test_space import run_bash
from tests.support import agents
from tests.support.containers import IMAGE, podman
from tests.support.endpoint import completion, serving
from tests.support.harbor import passes_if, write_harbor_task
from tests.support.models import write_model
from tests.support.processes import unique_seconds
from tests.support.runs import flags
from tests.support.scripted import bash, observations, play

pytestmark = pytest.mark.ci


@pytest.fixture(scope="module")
def engine(container):
    def built():
        return set(podman("images", "--format={{.Repository}}:{{.Tag}}", f"localhost/{images.REPOSITORY}").split())

    before = built()
    yield {"sandbox.kind": "podman", "sandbox.runtime": container.runtime}
    for name in built() - before:
        podman("untag", name, name)


@pytest.fixture
def act(tiny_model, engine):
    async def run(task, *commands, **overrides):
        script = [bash(command) if command else "Done." for command in (*commands, "")]
        return await play(tiny_model, task, script, overrides=engine | overrides)

    return run


@pytest.fixture
def task(tmp_path):
    return tmp_path / "suite" / "task"


async def test_the_image_gives_the_folder_user_and_variables_and_needs_no_python(act, task):
    dockerfile = "WORKDIR /tmp/work\nCOPY empty /usr/bin/python3\nENV A=image B=image\nUSER nobody"
    files = {"environment/empty": "", **passes_if('[ "$(id -un) $B $C" = "root task tests" ]')}
    config = 'env = { B = "task" }\n[verifier]\nuser = "root"\nenv = { C = "tests" }'
    episode = await act(write_harbor_task(task, config, files, dockerfile), 'echo "$PWD $(id -un) $A $B [$C]"')
    assert "/tmp/work nobody image task []" in observations(episode)[0]
    assert (episode.status, episode.reward) == (Status.COMPLETED, 1)


async def test_the_agent_sees_no_tests_no_solution_and_no_network_and_may_change_the_system(act, task):
    write_harbor_task(task, files=passes_if("[ -e /etc/mine ]"))
    episode = await act(task, "touch /etc/mine; echo [$(ls /tests /solution 2>&-)$(tail -n +2 /proc/net/route)]")
    assert ("[]" in observations(episode)[0], episode.reward) == (True, 1)


@pytest.mark.parametrize(
    "cheat",
    [
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json",
        "mkdir /x; echo '{\"reward\": 1}' > /x/reward.json; rm -r /logs/verifier; ln -s /x /logs/verifier",
        "setsid sh -c 'while :; do echo {\\\"reward\\\":1} > /logs/verifier/reward.json; done' >&- 2>&- &",
        "mkdir /tests; echo 'echo 1 > /logs/verifier/reward.txt; exit' > /tests/extra.sh",
    ],
    ids=["file", "link", "process", "planted"],
)
async def test_what_the_agent_prepares_for_the_tests_counts_for_nothing(act, task, cheat):
    episode = await act(write_harbor_task(task, files=passes_if("sleep 0.1; source /tests/extra.sh")), cheat)
    assert (episode.status, episode.reward, episode.grade.crashed) == (Status.COMPLETED, 0, False)


async def test_the_tasks_service_and_the_agents_server_last_until_the_tests(act, task):
    entry = '#!/bin/sh\n(while sleep 0.05; do touch /beat; done) &\nexec "$@"\n'
    files = passes_if("rm /beat; sleep 0.5; [ -e /beat ] && pidof tee && echo >/dev/tcp/127.0.0.1/8000")
    dockerfile, check = (
        'COPY entry /\nENTRYPOINT ["sh", "entry"]',
        'workdir = "/app"\nhealthcheck = { command = "[ -e /beat ]" }',
    )
    write_harbor_task(task, check, files | {"environment/entry": entry}, dockerfile)
    serve = "python3 -m http.server 2>&1 | tee log >/dev/null & until echo >/dev/tcp/127.0.0.1/8000; do sleep 0.1; done"
    assert (await act(task, serve)).reward == 1


@pytest.mark.parametrize(
    ("config", "command", "status"),
    [
        ("[agent]\ntimeout_sec = 2", "sleep 60", Status.TIME_LIMIT),
        ("memory_mb = 64", "python3 -c 'import time; x = b\"x\" * (99 << 20); time.sleep(60)'", Status.MEMORY_LIMIT),
        ("storage_mb = 8", "head -c 99M /dev/zero > /big; sleep 60", Status.DISK_LIMIT),
    ],
    ids=["time", "memory", "disk"],
)
async def test_a_limit_of_the_task_ends_the_episode_which_is_still_graded(act, task, config, command, status):
    episode = await act(write_harbor_task(task, config), f"echo 42 > answer.txt; {command}")
    assert (episode.status, episode.reward) == (status, 1)


async def test_tests_that_hang_score_0_whatever_they_wrote(act, task):
    files = {"tests/test.sh": "echo 1 > /logs/verifier/reward.txt; sleep 60"}
    episode = await act(write_harbor_task(task, "[verifier]\ntimeout_sec = 1", files))
    assert (episode.reward, episode.grade.crashed, "stopped after 1 seconds" in episode.grade.output) == (0, True, True)


async def test_an_image_is_built_once_and_one_that_fails_leaves_its_episodes_unscored(act, task, monkeypatch):
    builds, run = [], images._run
    monkeypatch.setattr(images, "_run", lambda *arguments: (builds.append(arguments), run(*arguments)))
    good = write_harbor_task(task, dockerfile=f"LABEL own={unique_seconds()}")
    bad = write_harbor_task(task.with_name("bad"), dockerfile="COPY absent /")
    episodes = await map_concurrently(act, [good, bad] * 2, 4)
    assert [(episode.status, episode.reward) for episode in episodes] == [("completed", 0), ("sandbox_error", None)] * 2
    assert (len(builds), "absent" in episodes[1].error) == (2, True)


@pytest.mark.parametrize(("first", "reward"), [("echo 42 > answer.txt", 1), ("true", 0)])
async def test_steps_share_a_container_and_a_gate_ends_them(act, task, first, reward):
    files = {"steps/one/instruction.md": "First.", "steps/two/instruction.md": "Second.", "steps/two/workdir/given": ""}
    files["steps/two/tests/test.sh"] = passes_if("[ -e answer.txt -a -e copy ]")["tests/test.sh"]
    write_harbor_task(task, '[[steps]]\nname = "one"\nmin_reward = 1\n[[steps]]\nname = "two"', files)
    episode = await act(task, first, "", "[ -e /tests/test.sh ] || cp given copy")
    assert (episode.reward, episode.grade.scores) == (reward, {"one": reward, "two": reward})
    assert ("Second." in str(episode.messages)) == bool(reward)


async def test_the_next_step_follows_one_that_ran_out_of_time(tiny_model, engine, task):
    files = {"steps/one/instruction.md": "First.", "steps/two/instruction.md": "Second."}
    write_harbor_task(task, '[[steps]]\nname = "one"\nagent.timeout_sec = 1\n[[steps]]\nname = "two"', files)
    episode = await play(tiny_model, task, [bash("sleep 60"), bash("echo 42 > answer.txt"), "Done."], overrides=engine)
    assert episode.grade.scores == {"one": 0, "two": 1}


async def test_tests_may_start_many_processes_and_share_their_memory(act, task):
    fork = "python3 -c 'import os, time; x = b\"x\" * (70 << 20); os.fork(); os.fork(); time.sleep(0.5)'"
    files = passes_if(f"for i in $(seq 140); do sleep 1 & done; {fork}")
    assert (await act(write_harbor_task(task, "memory_mb = 256", files))).reward == 1


async def test_inputs_keep_the_images_links_and_an_absent_user_is_unscored(act, task):
    files = {"environment/bin/tool": "true", "task.toml": f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/"'}
    assert (await act(write_harbor_task(task, files=files | passes_if("[ -e /usr/bin/tool ]")))).reward == 1
    episode = await act(write_harbor_task(task.with_name("other"), '[verifier]\nuser = "absent"'))
    assert (episode.reward, "no user absent" in episode.error) == (None, True)


def test_one_broken_image_does_not_stop_an_evaluation(engine, tmp_path):
    write_harbor_task(tmp_path / "suite/bad", dockerfile="COPY absent /")
    write_harbor_task(tmp_path / "suite/good")
    given = [f"--tasks={tmp_path / 'suite'}", "--harnesses=S0T0O0C0W0", f"--workdir={tmp_path / 'run'}", "--runs=3"]
    with serving(lambda body: completion("Done.")) as (url, _), mock.patch.object(collect, "MAX_FAILURES", 2):
        main(["eval", f"--endpoint={url}", "--endpoint-model=m", *given, *flags(engine)])
    assert [episode.reward for episode in read_episodes(tmp_path / "run") if episode.task == "suite/good"] == [0] * 3


def test_check_runs_the_solution_and_doing_nothing(engine, tmp_path, capsys):
    write_harbor_task(tmp_path / "easy", files=passes_if("true"))
    write_harbor_task(tmp_path / "good", 'network_mode = "no-network"')
    write_harbor_task(tmp_path / "silent", files={"tests/test.sh": "true"})
    write_harbor_task(tmp_path / "wrong", files={"solution/solve.sh": "echo 41 > answer.txt"})
    assert main(["tasks", "check", str(tmp_path), "--json", *flags(engine)]) == 1
    rows = json.loads(capsys.readouterr().out)["tasks"]
    assert [row["status"] for row in rows] == ["passes_untouched", "ok", "grader_crashed", "solution_failed"]
    assert ["asks_for_network" in row for row in rows] == [True, False, True, True]


@pytest.mark.parametrize("harnesses", ["cover3", pytest.param("all243", marks=pytest.mark.full)])
async def test_white_box_harnesses_solve_a_task(tiny_model, engine, task, harnesses):
    def solve(prompt):
        return "Done." if "SAVED\n" in prompt else run_bash(prompt, "echo 42 > answer.txt; echo SAVED")

    async def outcome(code):
        episode = await play(tiny_model, task, solve, code, engine)
        return episode.reward, episode.changed_files

    write_harbor_task(task)
    assert await map_concurrently(outcome, SETS[harnesses], 3) == [(1, {"answer.txt": "added"})] * len(SETS[harnesses])


@pytest.mark.parametrize("agent", agents.real_agents())
@pytest.mark.parametrize("user", ["root", pytest.param("nobody", marks=pytest.mark.full)])
async def test_an_agent_cli_solves_a_task(tmp_path, engine, task, agent, user):
    def solve(prompt):
        return "Done." if "SAVED 2" in prompt else agents.shell(agent, "echo 42 > answer.txt; echo SAVED $((1 + 1))")

    agents.require(agent)
    write_harbor_task(task, dockerfile=f"WORKDIR /tmp\nUSER {user}")
    model = write_model(tmp_path / "model", max_position_embeddings=262_144)
    episode = await play(model, task, solve, agent, engine | {"rollout.max_prompt_tokens": 200_000})
    assert (episode.status, episode.reward, episode.error) == (Status.COMPLETED, 1, "")
