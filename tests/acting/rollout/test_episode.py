import asyncio
import pickle
import subprocess
import sys

import pytest

from hs_jax.acting.rollout.episode import run_episode
from hs_jax.core.trajectory.episode import Status
from tests.support.models import write_model
from tests.support.processes import processes_with, unique_seconds
from tests.support.scripted import ScriptedEngine, bash, call, episode_spec, observations, play, xml_call
from tests.support.tasks import write_task

SOLVE = bash("echo 42 > answer.txt")


@pytest.fixture
def task(tmp_path, bubblewrap):
    return write_task(tmp_path / "task", inputs={"old.txt": "old", "gone.txt": "gone"})


async def test_an_episode_holds_its_grade_and_what_changed(tiny_model, task):
    episode = await play(tiny_model, task, [SOLVE + bash("rm gone.txt; echo new > old.txt"), "Done."])
    assert (episode.status, episode.reward, episode.grade.scores) == (Status.COMPLETED, 1, {"right": 1})
    assert episode.grade.output == '{"right": 1.0}\n'
    assert episode.changed_files == {"answer.txt": "added", "gone.txt": "deleted", "old.txt": "modified"}


@pytest.mark.parametrize(("name", "opener"), [("qwen3_thinking_2507", ""), ("qwen3", "<think>")])
async def test_a_reply_that_ends_within_its_thought_runs_nothing_and_says_so(tmp_path, task, name, opener):
    model = write_model(tmp_path / "model", chat_template=name)
    episode = await play(model, task, [f"{opener}I could {SOLVE}"])
    assert (episode.status, episode.reward, episode.changed_files) == (Status.UNFINISHED_THOUGHT, 0, {})
    assert (await play(model, task, [f"{opener}No.</think>"])).status == Status.COMPLETED


@pytest.mark.parametrize(
    ("second", "overrides", "status"),
    [
        (bash("true"), {"rollout.max_turns": 2}, Status.TURN_LIMIT),
        (bash("seq 2000"), {"rollout.max_response_tokens": 500}, Status.TOKEN_LIMIT),
        (bash("sleep 60"), {"rollout.max_seconds": 3}, Status.TIME_LIMIT),
        (bash("head -c 20M /dev/zero > big"), {"sandbox.disk_mb": 4}, Status.DISK_LIMIT),
    ],
)
async def test_at_a_limit_the_workspace_is_graded_as_it_was_left(tiny_model, task, second, overrides, status):
    episode = await play(tiny_model, task, [SOLVE, second], overrides=overrides)
    assert (episode.status, episode.reward) == (status, 1)


async def test_the_episode_goes_on_after_bad_calls(tiny_model, task):
    script = [call("invented"), "<tool_call>{oops", f"{SOLVE}\n{SOLVE[:30]}", "Done."]
    episode = await play(tiny_model, task, script)
    assert (episode.reward, [c.reply.unparsed_calls for c in episode.calls]) == (1, [0, 1, 1, 0])


async def test_a_model_acts_in_its_own_syntax_and_is_not_told_to_write_another(tmp_path, task):
    model = write_model(tmp_path / "model", chat_template="qwen3_5_think")
    replies = [SOLVE, xml_call("execute_bash", command="echo 42 > answer.txt"), "Done."]
    episode = await play(model, task, [f"Hm.\n</think>\n\n{reply}" for reply in replies], "S0T0O0C0W0+vague")
    assert (episode.reward, [c.reply.unparsed_calls for c in episode.calls]) == (1, [1, 0, 0])
    assert "could not be read" in episode.messages[3].content and "JSON" not in episode.messages[3].content


async def test_the_clock_stops_while_the_engine_works(tiny_model, task):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            await asyncio.sleep(1.5)
            return await super().generate(request)

    spec = episode_spec(tiny_model, task, overrides={"rollout.max_seconds": 2})
    assert (await run_episode(spec, Slow(tiny_model, [SOLVE, "Done."]))).status is Status.COMPLETED


async def test_failures_that_are_not_the_policys_have_no_grade(tiny_model, task, monkeypatch):
    failures = [
        await play(tiny_model, task, [SOLVE]),  # The script runs out.
        await play(tiny_model, task, [], overrides={"rollout.max_prompt_tokens": 10}),
    ]
    monkeypatch.setenv("PATH", "")
    failures.append(await play(tiny_model, task, []))
    assert [e.status for e in failures] == [Status.ENGINE_ERROR, Status.PROMPT_TOO_LONG, Status.SANDBOX_ERROR]
    assert all(episode.grade is None and episode.error for episode in failures)


async def test_the_grader_is_hidden_and_cannot_be_replaced(tiny_model, task):
    fake = "print(1); raise SystemExit"
    site = "$(python3 -m site --user-site)"
    plant = f"mkdir -p reward {site}; echo '{fake}' | tee reward/check.py reward/json.py > {site}/usercustomize.py"
    episode = await play(tiny_model, task, [bash("ls -A; find /root /tmp /opt -name check.py"), bash(plant), "Done."])
    assert observations(episode) == ["gone.txt\nold.txt", "[no output]"]
    assert (episode.reward, episode.grade.crashed) == (0, False)


@pytest.mark.parametrize(
    "command",
    [
        "mkdir out; ln -s ../reward/expected out/answer",
        "mkdir out; ln -s ../reward/expected out/answer; chmod 111 out",
        "mkdir /tmp/out; ln -s /tmp/out; ln -s $PWD/reward/expected out/answer",
    ],
)
async def test_a_link_to_the_graders_files_earns_nothing(tiny_model, task, command):
    checker = "import sys; print(float(open(sys.argv[1] + '/out/answer').read() == 'secret'))"
    write_task(task, checker=checker, other={"reward/expected": "secret"})
    honest = "mkdir out; printf secret > real; ln -s ../real out/answer"
    assert [(await play(tiny_model, task, [bash(c), "Done."])).reward for c in (honest, command)] == [1, 0]


async def test_json_in_a_traceback_is_no_score(tiny_model, task):
    write_task(task, checker="print(float(open('answer.txt').read()))")
    script = [bash("""echo '{"a": 1000}' > answer.txt"""), "Done."]
    assert (await play(tiny_model, task, script, overrides={"tasks.score_formula": "bench"})).reward == 0


async def test_a_limit_inside_a_task_group_is_still_scored(tiny_model, task):
    episode = await play(tiny_model, task, [], "tests.support.plugins:DiskFiller", {"sandbox.disk_mb": 4})
    assert (episode.status, episode.reward) == (Status.DISK_LIMIT, 0)


async def test_nothing_writes_during_grading(tiny_model, task):
    waiting = "setsid sh -c 'until [ -d reward ]; do :; done; echo 42 > answer.txt' > /dev/null 2>&1 &"
    assert (await play(tiny_model, task, [bash(waiting), "Done."])).reward == 0


@pytest.mark.parametrize("checker", ["raise ValueError", "import time; time.sleep(60)", "print('no score')"])
async def test_a_checker_that_crashes_or_hangs_gives_zero_and_is_counted(tiny_model, task, checker):
    episode = await play(
        tiny_model, write_task(task, checker=checker), ["Done."], overrides={"tasks.grader_seconds": 1}
    )
    assert (episode.status, episode.reward, episode.grade.crashed) == (Status.COMPLETED, 0, True)


@pytest.mark.parametrize(
    "command", ["rm -rf $PWD", "chmod 000 . ..", pytest.param("rm -rf $PWD; ln -s /usr $PWD", marks=pytest.mark.ci)]
)
async def test_wrecking_the_workspace_does_not_dodge_a_zero(tiny_model, task, command):
    assert (await play(tiny_model, task, [bash(command), bash("ls"), "Done."])).reward == 0


async def test_a_cancelled_episode_leaves_no_process(tiny_model, task):
    mark = unique_seconds()
    episode = asyncio.create_task(play(tiny_model, task, [bash(f"sleep {mark} & sleep {mark}")]))
    while not (processes_with(mark) or episode.done()):
        await asyncio.sleep(0.01)
    episode.cancel()
    with pytest.raises(asyncio.CancelledError):
        await episode
    assert not processes_with(mark)


@pytest.mark.ci
def test_a_spec_travels_to_a_process_that_never_imports_jax(tiny_model, task, pytestconfig):
    program = """
import asyncio, pickle, sys
from hs_jax.acting.rollout.episode import run_episode
from tests.support.scripted import ScriptedEngine
spec, script = pickle.load(sys.stdin.buffer)
episode = asyncio.run(run_episode(spec, ScriptedEngine(spec.environment.model_folder, script)))
pickle.dump((episode, "jax" in sys.modules), sys.stdout.buffer)
"""
    request = pickle.dumps((episode_spec(tiny_model, task), [SOLVE, "Done."]))
    answer = subprocess.check_output([sys.executable, "-c", program], input=request, cwd=pytestconfig.rootpath)
    episode, imported_jax = pickle.loads(answer)
    assert (episode.reward, imported_jax) == (1, False)
