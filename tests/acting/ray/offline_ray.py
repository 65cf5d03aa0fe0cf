"""The pool on a real cluster of two nodes, neither of which can see the files of these tests."""

import asyncio
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hs_jax
from hs_jax.acting.harness.external.definition import load_definition
from hs_jax.acting.harness.external.install import folder_of
from hs_jax.acting.rollout.episode import EpisodeSpec
from hs_jax.acting.rollout.pool import LocalPool, map_concurrently
from hs_jax.core.errors import UserError
from hs_jax.jobs.setup.pools import open_pool
from tests.support import suites
from tests.support.agents import write_tiny_agent
from tests.support.cluster import ADDRESS, ROOT, Cluster, packets_without_a_route, stop_node
from tests.support.endpoint import completion, serving
from tests.support.own_code import Script
from tests.support.processes import processes_with, unique_seconds, wait_until
from tests.support.runs import HS_JAX, flags, metrics, short_run
from tests.support.scripted import ScriptedEngine, bash, call, episode_spec, settings_with
from tests.support.sglang import ServerProcess
from tests.support.tasks import write_task

PROBE = """
import asyncio, json, os, sys
import hs_jax

class Probe:
    async def run(self, session):
        await session.chat.complete([hs_jax.Message("user", "Hello.")])
        if session.seed == {crash}:
            os._exit(1)
        if session.seed == {nap} and os.environ["NODE"] == "second":
            await session.sandbox.run(["sleep", "{seconds}"], seconds=None)
        seen = dict(node=os.environ["NODE"], pid=os.getpid(), jax="jax" in sys.modules, shared=os.path.exists("{file}"))
        session.transcript.append(hs_jax.Message("user", json.dumps(seen)))
        return hs_jax.Status.COMPLETED
"""
CRASH, NAP, SECONDS = 101, 102, unique_seconds()

SPACE = """
from dataclasses import replace
SPACE = {"M": {"a rule": lambda blueprint: replace(blueprint, system=(*blueprint.system, "A level of our own."))}}
"""
PLUGINS = """
import dataclasses, pathlib, sys
import hs_jax
sys.path.insert(0, str(pathlib.Path(__file__).parent))
import neighbour.words

def rule(blueprint):
    return dataclasses.replace(blueprint, system=(*blueprint.system, neighbour.words.RULE))

async def grade(task, sandbox, transcript):
    return hs_jax.Grade(float(pathlib.Path(__file__).with_name("reward.txt").read_text()))

class Lines:
    name = "lines"
    def __init__(self, path):
        self.lines = open(path).read().split()
    def ids(self):
        return self.lines
    def load(self, line):
        return hs_jax.Task(line, line, grade)
"""

# In step 2 each episode notes its worker, and waits between its two turns until it is told to go on.
GATED = """
import asyncio, os, pathlib
import hs_jax

class TwoTurns:
    async def run(self, session):
        gate, messages = pathlib.Path("{gate}"), [hs_jax.Message("user", session.prompt)]
        messages += [(await session.chat.complete(messages)).message, hs_jax.Message("user", "Go on.")]
        if gated := session.chat.calls[0].tokens.weight_version == 1:
            (gate / f"{{session.seed}}.{{os.getpid()}}.began").touch()
            while not (gate / "open").exists():
                await asyncio.sleep(0.05)
        await session.chat.complete(messages)
        if gated:
            (gate / f"{{session.seed}}.{{os.getpid()}}.ended").touch()
        return hs_jax.Status.COMPLETED
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(hidden=tmp_path_factory.getbasetemp()) as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.start_node("head")
        cluster.start_node("second")
        patch.setenv("RAY_AUTH_TOKEN_PATH", str(cluster.token))
        patch.setenv("RAY_TMPDIR", str(cluster.folder))
        patch.setenv("HS_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.chdir(tmp_path_factory.mktemp("driver"))
        Path("library").mkdir()
        patch.syspath_prepend(Path("library").resolve())
        yield cluster
    assert packets_without_a_route() == 0


def script(prompt):
    if "<tool_response>" in prompt:
        return "Done."
    if "Use the agent." in prompt:
        return call("bash", cmd="/opt/agent/bin/answer > answer.txt")
    return call("web_search", query="zebra") + bash("cat /data/* *.txt; stat -c %y *.txt; echo 42 > answer.txt")


@pytest.fixture(scope="module")
def engine(tiny_model):
    return ScriptedEngine(tiny_model, script)


@pytest.fixture(scope="class")
def pool(cluster, engine):
    handler = signal.getsignal(signal.SIGTERM)
    with open_pool(settings_with({"rollout.ray": ADDRESS}), engine) as pool:
        assert signal.getsignal(signal.SIGTERM) == handler
        yield pool


@pytest.fixture(scope="module")
def probe(tiny_model, tmp_path_factory):
    file = tmp_path_factory.mktemp("probe") / "probe.py"
    file.write_text(PROBE.format(crash=CRASH, nap=NAP, seconds=SECONDS, file=file))
    return episode_spec(tiny_model, write_task(file.parent / "suite" / "task"), f"{file}:Probe")


async def run_all(pool, spec, seeds):
    return await map_concurrently(pool.run, [dataclasses.replace(spec, seed=seed) for seed in seeds], 16)


def seen_by(episodes):
    assert {episode.status for episode in episodes} == {"completed"}, [episode.error for episode in episodes]
    return [json.loads(episode.messages[0].content) for episode in episodes]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


class TestOnePool:
    def test_both_nodes_work_for_any_thread_without_jax_or_our_files(self, pool, probe):
        with ThreadPoolExecutor() as threads:
            batches = list(threads.map(lambda _: asyncio.run(run_all(pool, probe, range(2))), range(2)))
        seen = seen_by([episode for batch in batches for episode in batch])
        assert {(one["node"], one["jax"], one["shared"]) for one in seen} == {
            ("head", False, False),
            ("second", False, False),
        }

    async def test_episodes_equal_local_ones_with_every_kind_of_file(self, pool, engine, tiny_model):
        here = Path.cwd()
        write_files(
            {
                "code/plugins.py": PLUGINS,
                "code/neighbour/__init__.py": "",
                "code/neighbour/words.py": "RULE = 'Mind the neighbour.'",
                "code/reward.txt": "0.25",
                "library/by_name.py": "def same(chat):\n    return chat",
                "levels/space.py": SPACE,
                "data/lines": "first second",
                "wording/system_0.jinja": "Our own wording.",
                "corpus/deep/zebra.md": "A zebra has stripes.",
                "mounted/note": "A mounted note.",
                "own.toml": f'extends = "{here}/agent/tiny.toml"\ninstall = {{ pip = ["only-here"] }}',
            }
        )
        (here / "agent").mkdir()
        write_tiny_agent(here / "agent")
        installed = folder_of(load_definition("own.toml").install)
        write_files({installed / "bin/answer": "#!/bin/sh\necho 42", installed / ".complete": ""})
        (installed / "bin/answer").chmod(0o755)
        task = write_task(here / "real" / "files", inputs={"given.txt": "An input."})
        write_task(here / "real" / "agent", "Use the agent.")
        Path("tasks").symlink_to(here / "real")
        Path("mount").symlink_to("mounted")
        overrides = {
            "harnesses.components": "code/plugins.py:rule",
            "harnesses.space": "levels/space.py:SPACE",
            "harnesses.wording": "wording",
            "tools.search": str(here / "corpus"),
            "sandbox.mounts": "mount:/data",
            "rollout.chat": "by_name:same",
        }
        environment = dataclasses.replace(
            episode_spec(tiny_model, task, overrides=overrides).environment,
            suites=f"tasks,{here}/code/plugins.py:Lines:{here}/data/lines",
        )
        pairs = [("real/files", "S0T0O0C0W0M1"), ("lines/second", "S0T0O0C0W0"), ("real/agent", "own.toml")]
        specs = [EpisodeSpec(*pair, 1, seed, seed, environment) for pair in pairs for seed in range(2)]

        local, remote = [
            [dataclasses.replace(episode, seconds=0) for episode in await map_concurrently(one.run, specs, 8)]
            for one in (LocalPool(engine), pool)
        ]
        assert remote == local
        assert [episode.reward for episode in remote] == [1, 1, 0.25, 0.25, 1, 1]
        shown = "\n".join(message.content for message in remote[0].messages)
        for text in ("Mind the neighbour.", "Our own wording.", "has stripes", "A mounted note.", "An input."):
            assert text in shown
        assert "A level of our own." in shown

    async def test_a_cancel_ends_the_sandbox_before_it_returns(self, pool, probe):
        running = asyncio.create_task(run_all(pool, probe, [NAP] * 2))
        await until(lambda: processes_with(SECONDS))
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled()
        assert not processes_with(SECONDS)

    async def test_a_killed_worker_costs_a_retry_and_leaves_no_sandbox(self, pool, probe):
        victim = next(one["pid"] for one in seen_by(await run_all(pool, probe, range(2))) if one["node"] == "second")
        running = asyncio.create_task(run_all(pool, probe, [NAP] * 4))
        await until(lambda: len(processes_with(SECONDS)) == 2)
        os.kill(victim, signal.SIGKILL)
        assert [one["node"] for one in seen_by(await running)] == ["head"] * 4
        await until(lambda: not processes_with(SECONDS))

    async def test_an_episode_that_kills_its_workers_is_given_up(self, pool, probe, monkeypatch):
        monkeypatch.setattr("hs_jax.acting.ray.pool.ATTEMPTS", 2)
        (episode,) = await run_all(pool, probe, [CRASH])
        assert (episode.status, episode.grade) == ("worker_error", None)
        assert "lost 2 times" in episode.error

    async def test_a_node_may_join_and_die(self, cluster, pool, probe):
        late = cluster.start_node("late")
        workers = {one["node"]: one["pid"] for one in seen_by(await run_all(pool, probe, range(3)))}
        assert workers.keys() == {"head", "second", "late"}
        stop_node(late)
        os.kill(workers["late"], signal.SIGKILL)
        assert "late" not in {one["node"] for one in seen_by(await run_all(pool, probe, range(3)))}

    async def test_unfit_nodes_are_set_aside(self, cluster, pool, probe, caplog):
        for name in ("hs_jax", "sandboxes"):
            shutil.copytree(ROOT / name, cluster.folder / "other" / name)
        with (cluster.folder / "other/hs_jax/core/seeds.py").open("a") as file:
            file.write("# Another version.\n")
        its_bwrap = shutil.copy(shutil.which("bwrap"), cluster.folder / "bwrap")
        nodes = [
            cluster.start_node("different", path=cluster.folder / "other"),
            cluster.start_node("breaks", "--ro-bind", its_bwrap, os.path.realpath(shutil.which("bwrap"))),
        ]
        assert {one["node"] for one in seen_by(await run_all(pool, probe, range(5)))} == {"head", "second", "breaks"}
        assert "differs from the driver's" in caplog.text
        its_bwrap.write_text("#!/bin/sh\necho No namespaces here. >&2; exit 1")
        assert {one["node"] for one in seen_by(await run_all(pool, probe, range(5)))} == {"head", "second"}
        assert "No namespaces here." in caplog.text
        for node in nodes:
            stop_node(node)

    async def test_with_no_fit_node_it_says_why(self, pool, probe):
        write_files({"lonely/plugins.py": PLUGINS.replace("import neighbour.words", "open('lonely/.hidden')")})
        write_files({"lonely/.hidden": "", "lonely/lines": "first"})
        environment = dataclasses.replace(probe.environment, suites="lonely/plugins.py:Lines:lonely/lines")
        with pytest.raises(UserError, match=r"(?s)no node can run episodes.*lonely/.hidden"):
            await pool.run(dataclasses.replace(probe, task="lines/first", environment=environment))


def test_an_endpoint_is_evaluated_and_a_killed_driver_leaves_no_sandbox(cluster, tmp_path, monkeypatch):
    seconds, naps = unique_seconds(), [True]

    def answer(body):
        command = f"sleep {seconds}" if naps and "Nap." in json.dumps(body) else "echo 42 > answer.txt"
        done = body["messages"][-1]["role"] == "tool"
        return completion("Done.") if done else completion(calls=[("execute_bash", json.dumps({"command": command}))])

    monkeypatch.setenv("OPENAI_API_KEY", "only-the-driver-has-it")
    write_task(tmp_path / "suite" / "task", "Nap.")
    with serving(answer) as (url, requests):
        command = [*HS_JAX, "eval", f"--endpoint={url}", "--endpoint-model=m", f"--tasks={tmp_path / 'suite'}"]
        command += ["--harnesses=base", "--runs=2", f"--workdir={tmp_path / 'eval'}", f"--config.rollout.ray={ADDRESS}"]
        command += ["--config.tools.command_seconds=600"]
        with subprocess.Popen(command) as driver:
            try:
                wait_until(lambda: len(processes_with(seconds)) == 2 or driver.poll() is not None)
                assert driver.poll() is None
            finally:
                driver.kill()
        wait_until(lambda: not processes_with(seconds))
        naps.clear()
        subprocess.run(command, check=True)
        assert not [copy for node in ("head", "second") for copy in cluster.folder.glob(f"{node}/ray/*/root")]

        (wrong := tmp_path / "token").write_text("wrong")
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(wrong))
        refused = subprocess.run(command, capture_output=True, text=True)
    assert [episode.reward for episode in hs_jax.read_episodes(tmp_path / "eval")] == [1, 1]
    assert {request["authorization"] for request in requests} == {"Bearer only-the-driver-has-it"}
    assert (refused.returncode, "cannot join the cluster" in refused.stderr) == (2, True), refused.stderr


async def test_benchmarks_reach_the_nodes_and_the_judges_key_does_not(cluster, monkeypatch):
    class Policy:
        async def reply(self, request):
            if request.messages[-1].role == "tool":
                return await suites.Moves("<FINAL_ANSWER>2602</FINAL_ANSWER>").reply(request)
            mails = any(tool.name == "mail_send" for tool in request.tools)
            command = "cat /corpus/*; cp notes.md answer.txt; echo Hello | tee note.md output/memo.md"
            return await suites.Moves(("mail_send", {"to": "a@b"}) if mails else suites.shell(command)).reply(request)

    monkeypatch.setenv("JUDGE_API_KEY", "only-the-driver-has-it")
    here, mark = Path.cwd(), {"reasoning": "", "passed": True}
    Path("linked").symlink_to(suites.write_pinchbench(here / "pinch"))
    kept = suites.write_officeqa(Path(os.environ["HS_JAX_CACHE"], "datasets", "owner%2Fquestions@main"))
    (kept / ".hs-jax-complete").touch()
    suites.write_jobbench(here / "job", [{"rubric": "Greets", "weight": 1}])
    named = [("pinchbench:linked", 1), ("owner/questions", 0), ("job", 0)]
    named += [(suites.write_claw_eval(here / "claw"), 0), (suites.write_clawgym_bench(here / "bench"), 0)]
    verdict = mark | {"score": 1, "total": 1, "scores": {"criterion_1": 1, "criterion_2": 0}, "criteria": [mark]}
    with suites.judging(lambda *_: verdict) as (keys, requests):
        settings = settings_with(keys | {"rollout.ray": ADDRESS})
        specs = [suites.spec_of(tasks, settings, task=task) for tasks, task in named]
        with open_pool(settings, Policy()) as pool:
            episodes = [await pool.run(spec) for spec in specs]
    assert [e.reward for e in episodes] == pytest.approx([0.75, 1, 1, 1, 0.85]), [e.error for e in episodes]
    assert "Spent in 1940" in episodes[1].messages[-2].content
    assert {request["authorization"] for request in requests} == {"Bearer only-the-driver-has-it"}


async def test_a_table_with_its_own_reward_environment_and_user(cluster, tmp_path, monkeypatch):
    for name in ("shop.py", "shop.jsonl"):
        shutil.copy(Path(__file__).parents[3] / "docs/examples" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    settings = settings_with({"rollout.ray": ADDRESS})
    spec = suites.spec_of("shop.jsonl@grader=shop.py:reward@tools=shop.py:Shop@user=shop.py:customer", settings)
    with open_pool(settings, Script("Which?", ("cancel_order", {"order": "B42"}), "Done.")) as pool:
        episode = await pool.run(spec)
    assert (episode.reward, episode.messages[3].content) == (1, "It is order B42."), episode.error


def test_killing_a_server_and_a_worker_in_mid_step_loses_nothing(cluster, tiny_model, tmp_path):
    (gate := cluster.folder / "gate").mkdir()
    (tmp_path / "gated.py").write_text(GATED.format(gate=gate))
    for name in ("one", "two"):
        write_task(tmp_path / "suite" / name, f"Task {name}.")

    def marks(kind):
        return {tuple(map(int, path.stem.split("."))) for path in gate.glob(f"*.{kind}")}

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ServerProcess(tiny_model, kind)) for kind in ("torch", "jax")]
        changes = {
            "sglang.servers": ",".join(server.wait_until_up().url for server in servers),
            "rollout.ray": ADDRESS,
            "harnesses.train": f"{tmp_path / 'gated.py'}:TwoTurns",
            "train.steps": 3,
        }
        options = ["--config=base", *flags(short_run(tiny_model, tmp_path / "suite", changes))]
        driver = stack.enter_context(subprocess.Popen([*HS_JAX, "train", *options, f"--workdir={tmp_path / 'run'}"]))
        stack.callback(driver.kill)
        wait_until(lambda: len(marks("began")) == 4 or driver.poll() is not None, seconds=600)

        # Each server is the home of one group. One of them now gets its requests and never answers.
        servers[0].process.send_signal(signal.SIGSTOP)
        (gate / "open").touch()
        wait_until(lambda: len(marks("ended")) >= 2)
        seed, worker = min(marks("began") - marks("ended"))
        os.kill(worker, signal.SIGKILL)
        servers[0].kill()
        assert driver.wait() == 0

    assert [pid != worker for ended, pid in marks("ended") if ended == seed] == [True]
    rows, episodes = metrics(tmp_path / "run"), list(hs_jax.read_episodes(tmp_path / "run"))
    print([(row["gradient_norm"], row["logprob_gap_max"], row["logprob_gap_tokens"]) for row in rows])
    assert [(row["step"], row["statuses"]) for row in rows] == [(step, {"completed": 4}) for step in (1, 2, 3)]
    assert {len(episode.calls) for episode in episodes} == {2}
    for row in rows:
        tokens = [call.tokens for episode in episodes if episode.step == row["step"] for call in episode.calls]
        assert {one.weight_version for one in tokens} == {row["step"] - 1}
        assert row["logprob_gap_tokens"] == sum(len(one.sampled) for one in tokens)
        assert row["gradient_norm"] > 0
        assert row["logprob_gap_max"] < 1e-3
