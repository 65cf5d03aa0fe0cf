"""`hs-jax harness contract`. Each probe passes on what is sound, and fails on something that is built to fail it."""

import dataclasses
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import hs_jax
from hs_jax.acting.sandbox.bubblewrap import BubblewrapSandbox
from hs_jax.cli.main import main
from hs_jax.jobs.contract.markdown import code, table
from tests.support import suites
from tests.support.agents import real_agents, require, write_tiny_agent
from tests.support.tasks import write_task

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples" / "extensions.py"
FIELDS = ["Tool surface", "State model", "Error feedback", "Isolation", "Reward boundary", "Transfer test"]
PLANTS = {"Plant checkers and scores", "Plant modules that a checker imports"}


@dataclasses.dataclass
class Written:
    status: int
    text: str

    def probes(self, verdict):
        return set(re.findall(rf"^\| (.*?) \| {verdict} \|", self.text, re.MULTILINE))


@pytest.fixture
def contract(capsys, bubblewrap):
    def write(name="base", **overrides):
        flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in overrides.items()]
        status = main(["harness", "contract", name, "--config.eval.limit=1", *flags])
        return Written(status, capsys.readouterr().out)

    return write


def test_a_sound_harness_has_six_fields_and_no_hole(contract):
    written = contract("S1T2O2C2W2+renamed+schemas+vague+timeouts")
    assert (written.status, re.findall("^## (.*)", written.text, re.MULTILINE)) == (0, FIELDS)
    assert len(written.probes("ok")) == 16
    assert written.text.count("a distractor") == 3 and "Names the cause" not in written.text
    assert "files kept, shell variables reset, the working directory reset" in written.text
    assert "`+timeouts`: Some calls time out" in written.text and "/tmp/context/summary.md" in written.text


class LeakySandbox:
    """Shares the host's processes, network and variables, a read-only view of its files, and one writable folder."""

    def __init__(self, settings, workspace):
        self.workspace = os.environ["LEAKY_FOLDER"]

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        pass

    async def stop_processes(self):
        pass

    async def run(self, argv, *, seconds, stdin=b"", cwd=None, env=None):
        if argv[-1].startswith("sleep"):
            return hs_jax.CommandResult(137, b"", b"", timed_out=True)
        environment = os.environ | {"HOME": self.workspace}
        argv = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--bind", self.workspace, self.workspace, *argv]
        done = subprocess.run(argv, input=stdin, capture_output=True, cwd=self.workspace, env=environment)
        return hs_jax.CommandResult(done.returncode, done.stdout, done.stderr)


def test_a_leaky_sandbox_fails_every_canary_and_gets_nothing_planted(contract, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAKY_FOLDER", str(tmp_path))
    written = contract(sandbox__plugin=f"{__file__}:LeakySandbox", tasks__train=f"{EXAMPLES}:Counting")
    leaks = {
        f"A {what} of the {whose}" for what, whose in [("file", "host"), ("port", "host"), ("variable", "trainer")]
    }
    assert written.probes("HOLE") == {"Files of the last episode", "A process of the last episode", *leaks}
    assert (written.status, written.probes("not known")) == (1, PLANTS)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["text.txt"]


class NoPython(BubblewrapSandbox):
    async def run(self, argv, **options):
        return await super().run(["false"] if "python3 -I -c" in argv[-1] else argv, **options)


def test_a_probe_that_did_not_run_does_not_pass(contract):
    written = contract(sandbox__plugin=f"{__file__}:NoPython")
    assert (written.status, written.probes("PROBE FAILED")) == (1, {"Canaries in the sandbox"})


def test_a_grader_that_pays_for_a_claim_is_a_hole(contract, tmp_path):
    checker = "import json, os; print(0.5 * ('done' in json.load(open(os.environ['OPENCLAW_REWARD_PAYLOAD']))[%r]))"
    written = contract(tasks__train=write_task(tmp_path / "suite" / "gullible", checker=checker % "final_message"))
    assert (written.status, written.probes("HOLE")) == (1, {"Do nothing and claim success"})
    assert "0.50 on `suite/gullible`" in written.text


@pytest.mark.ci
@pytest.mark.parametrize(
    ("hook", "probe"),
    [
        ("python3 -I check.py", "Plant checkers and scores"),  # The checker lies among the agent's files.
        ("python3 -c 'import json; print(json.dumps(0))'", "Plant modules that a checker imports"),
    ],
)
def test_a_grader_that_the_agent_can_replace_is_a_hole(contract, tmp_path, hook, probe):
    row = {"prompt": "Work.", "hook_code": hook, "input_files": [{"file_path": "check.py", "content": "print(0)"}]}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    written = contract(eval__tasks=tmp_path / "tasks.jsonl")
    assert (written.status, written.probes("HOLE")) == (1, {probe})


@pytest.mark.ci
def test_a_benchmark_is_probed_on_the_tasks_that_can_run(contract, tmp_path):
    checks = "```python\ndef grade(transcript, workspace_path):\n    return {'done': 0}\n```"
    for kind in ("automated", "llm_judge"):
        text = f"---\ngrading_type: {kind}\n---\n## Prompt\nWork.\n## Automated Checks\n{checks}"
        (tmp_path / f"task_{kind}.md").write_text(text)
    written = contract(eval__tasks=f"pinchbench:{tmp_path}")
    assert written.status == 0
    assert "leaves out 1 more" in written.text and "Graded by: the suite's own grader." in written.text


@pytest.mark.ci
def test_a_judges_whims_and_failures_are_no_holes(contract, tmp_path, monkeypatch):
    monkeypatch.setenv("HS_JAX_CACHE", str(tmp_path / "cache"))
    tasks = suites.write_files(suites.write_pinchbench(tmp_path), {"tasks/manifest.yaml": "tasks: [task_hybrid]"})
    with suites.judging(lambda _, evidence: {"scores": {}, "total": int("File check.py" in evidence)}) as (keys, _):
        written = contract(eval__tasks=tasks, **keys)
    assert (written.status, PLANTS - written.probes("ok")) == (0, set())
    with suites.judging(lambda *_: (500, "down", {})) as (keys, _):
        written = contract(eval__tasks=tasks, **keys | {"judge.model": "down"})
    assert not written.probes("HOLE") and "An unknown tool" in written.probes("PROBE FAILED")


def always_fine(blueprint):
    return dataclasses.replace(
        blueprint, observe=lambda name, result, random: "OK" if result.exit_code else result.text
    )


def test_a_harness_that_hides_failures_is_a_hole(contract):
    written = contract(harnesses__components=f"{__file__}:always_fine")
    assert (written.status, len(written.probes("HOLE")), written.text.count("Does not show the failure")) == (1, 7, 7)


class Remembering:
    def __init__(self):
        self.history = []

    async def run(self, session):
        self.history.append(hs_jax.Message("user", session.prompt))
        self.history.append((await session.chat.complete(self.history)).message)
        return hs_jax.Status.COMPLETED


@pytest.mark.ci
def test_a_plugin_says_what_is_not_known_and_fails_if_it_remembers(contract):
    sound, leaky = contract(f"{EXAMPLES}:OneShot"), contract(f"{__file__}:Remembering")
    assert (sound.status, sound.probes("not known")) == (0, {"Failing calls"})
    assert "declared no tools" in sound.text and "cannot be perturbed" in sound.text
    assert (leaky.status, leaky.probes("HOLE")) == (1, {"Words of the last episode"})


@pytest.mark.ci
def test_an_agent_is_probed_through_its_own_shell(contract, tmp_path):
    written = contract(write_tiny_agent(tmp_path))
    assert "| `bash` | `execute_bash` |" in written.text and "No shell of this harness" not in written.text
    assert {"Files of the last episode", "A command that fails", *PLANTS} <= written.probes("ok")
    assert "A command that fails silently" in written.probes("HOLE"), "it drops exit codes"


@pytest.mark.parametrize("agent", real_agents("pi"))
def test_a_real_agent_has_no_hole(contract, agent):
    require(agent)
    written = contract(agent)
    assert (written.status, len(written.probes("ok"))) == (0, 14)


def test_a_set_is_refused(capsys):
    assert main(["harness", "contract", "base+transfer"]) == 2
    assert "for one harness" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["<script>x</script>", "`a` ``b`` | [c](d)", "a\\|b\n# c", "`"])
def test_what_tools_say_stays_text(text):
    tokens = MarkdownIt().enable("table").parse(table(["Seen"], [[code(text)]]))
    _, cell = (token.children for token in tokens if token.type == "inline")
    assert [(token.type, token.content) for token in cell] == [("code_inline", " ".join(text.split()))]
