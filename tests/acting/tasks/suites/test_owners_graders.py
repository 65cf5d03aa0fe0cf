"""Our scores against those of each benchmark's own code, which runs in a sandbox too."""

import itertools
import json
import os
import re
import zlib
from random import Random

import pytest
import yaml

from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.sandbox.files import put_files
from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.suites.officeqa import is_correct
from hs_jax.acting.tasks.workspace import grade_workspace, prepare_workspace
from hs_jax.core.protocols import File
from hs_jax.core.settings import SandboxSettings, TaskSettings
from hs_jax.core.trajectory.messages import Message, ToolCall
from tests.support.suites import checkout

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("bubblewrap")]


def last_json(result):
    assert result.exit_code == 0, result.stderr.decode()
    return json.loads(result.stdout.splitlines()[-1])


def used(name, arguments, result="ok"):
    """Under an opaque name, as a harness might show it."""
    call = ToolCall("id", "fn_1", {}, name, arguments)
    return [Message("assistant", "", tool_calls=(call,)), Message("tool", result, tool_call_id="id")]


PINCHBENCH = """
import json, pathlib, sys
sys.path.insert(0, "/opt/owners/scripts")
import lib_grading, lib_tasks
name, transcript, workspace = json.load(sys.stdin)
lib_grading.call_judge_api = lambda **_: {"status": "success", "text": '{"scores": {"a": 0.625}, "total": 0.625}'}
task = lib_tasks.TaskLoader(None).load_task(pathlib.Path(f"/opt/owners/tasks/{name}.md"))
run = {"transcript": transcript, "workspace": workspace, "status": "success"}
try:
    score = lib_grading.grade_task(task=task, execution_result=run, skill_dir=None).score
except Exception:
    score = 0.0  # As their benchmark.py does.
print("\\n" + json.dumps([score, task.prompt, len(task.workspace_files or [])]))
"""


class PinchJudge:
    async def ask(self, question):
        return {"scores": {"a": 0.625}, "total": 0.625}


def pinch_attempt(task, text):
    """Reads the inputs, and fills each file that the prompt names with what the task says it expects."""
    expected = text.partition("## Expected Behavior")[2].partition("## Automated Checks")[0]
    asked = " ".join([task.prompt, *(follow_up.prompt for follow_up in task.follow_ups)])
    inputs = [file.path for file in task.files]
    outputs = set(re.findall(r"(?<![\w./:-])(?:\w+/)*[\w-]+\.(?:md|txt|json|csv|py|ics|ya?ml|sh)\b", asked))
    ours = [Message("system", "Be good."), Message("user", task.prompt)]
    theirs = [("user", {"type": "text", "text": task.prompt})]
    steps = [("file_editor", {"action": "read", "path": path}, "read", {"path": path}) for path in inputs]
    steps += [("web_search", {"query": "news"}, "web_search", {"query": "news"})]
    steps += [("execute_bash", {"command": c}, "exec", {"command": c}) for c in ("gws gmail list", "gh issue list")]
    for name, arguments, their_name, their_arguments in steps:
        ours += used(name, arguments)
        theirs += [("assistant", {"type": "toolCall", "name": their_name, "arguments": their_arguments})]
        theirs += [("toolResult", {"type": "text", "text": "ok"})]
    ours.append(Message("assistant", expected))
    theirs.append(("assistant", {"type": "text", "text": expected}))
    events = [{"type": "message", "message": {"role": role, "content": [item]}} for role, item in theirs]
    return [File(path, expected.encode()) for path in sorted(outputs - set(inputs))], ours, events


async def test_pinchbench():
    root = checkout("HS_JAX_PINCHBENCH", "pinchbench/skill")
    catalog, settings = Catalog(str(root), TaskSettings()), SandboxSettings(mounts=f"{root}:/opt/owners")
    ours, theirs, code_scores = {}, {}, []
    for key in catalog.entries:
        task = catalog.load(key, Backstage(settings, PinchJudge()))
        outputs, transcript, events = pinch_attempt(task, (root / "tasks" / f"{task.id}.md").read_text())
        async with make_sandbox(settings, task.workspace) as sandbox:
            before = await prepare_workspace(task, sandbox)
            await put_files(sandbox, outputs)
            grade, _ = await grade_workspace(task, sandbox, transcript, before)
            given = json.dumps([task.id, events, task.workspace]).encode()
            result = await sandbox.run(["python3", "-c", PINCHBENCH], seconds=120, stdin=given, cwd="/")
        ours[key], (theirs[key], prompt, files) = grade.reward, last_json(result)
        assert task.follow_ups or task.prompt == prompt
        assert len(task.files) + sum("this copy lacks" in need for need in task.needs) == files
        code_scores += [grade.scores.get("code", grade.reward)] * (task.metadata["judge_share"] < 1)
    print(f"{len(code_scores)} checkers, {sum(map(bool, code_scores))} above 0, {len(set(code_scores))} scores")
    assert ours == pytest.approx(theirs, abs=1e-12)
    assert (len(ours), len(code_scores)) == (147, 126)
    assert sum(map(bool, code_scores)) > 100 and len(set(code_scores)) > 30


CLAW_EVAL = """
import json, sys, types, zlib
sys.path.insert(0, "/opt/claw-eval/src")
from claw_eval.cli import _grade_with_optional_params
from claw_eval.graders.registry import get_grader
from claw_eval.models import *
sys.modules["claw_eval.runner"] = runner = types.ModuleType("runner")
runner.__path__ = ["/opt/claw-eval/src/claw_eval/runner"]
from claw_eval.runner.dispatcher import ToolDispatcher
from claw_eval.runner.services import ServiceManager
import httpx

name, prompt, calls, reply, snapshot = json.load(sys.stdin)
space = types.SimpleNamespace
def scored(text): return space(score=zlib.crc32(text.encode()) % 101 / 100, reasoning="")
labels = space(choices=[space(message=space(content='{"msg_001": "needs reply", "msg_004": "spam"}'))])
judge = space(
    evaluate=lambda task, conversation, actions, rubric: scored(rubric + conversation[-200:]),
    evaluate_actions=lambda task, artifacts, rubric: scored(rubric),
    model_id="", client=space(chat=space(completions=space(create=lambda **_: labels))),
)
task = TaskDefinition.from_yaml(f"/opt/claw-eval/tasks/{name}/task.yaml")
ServiceManager(task.services).reset_all()
dispatcher, messages, dispatches = ToolDispatcher(task.get_endpoint_map()), [Message(role="user", content=prompt)], []
for tool, arguments in calls:
    result, dispatch = dispatcher.dispatch(use := ToolUseBlock(id="id", name=tool, input=arguments), "")
    messages += [Message(role="assistant", content=[use]), Message(role="user", content=[result])]
    dispatches.append(dispatch)
messages = [TraceMessage(trace_id="", message=m) for m in [*messages, Message(role="assistant", content=reply)]]
urls = {s.name: s.reset_endpoint.rsplit("/reset", 1)[0] + "/audit" for s in task.services if s.reset_endpoint}
scores, _ = _grade_with_optional_params(
    get_grader(name, "/opt/claw-eval/tasks"), messages, dispatches, task, judge=judge, media_events=[],
    audit_data={service: httpx.get(url).json() for service, url in urls.items()}, env_snapshot=snapshot,
)
print(json.dumps([compute_task_score(scores), [d.response_status >= 400 for d in dispatches]]))
"""
SOLUTIONS = [File(name, b"print(1)") for name in ("encoded.dat", "filter.py", "migrate_data.py", "decode.py")]


class ClawStage(Backstage):
    """A judge whose score hangs on the question. It keeps the workshop, so that the owners' code finds the services."""

    asked = False

    async def ask(self, *questions):
        self.asked = True
        return list(map(self._verdict, questions))

    def _verdict(self, question):
        if "score" not in question.schema.get("properties", {}):
            return {"msg_001": "needs reply", "msg_004": "spam"}
        text = question.instructions.partition("\n\nThe rubric:\n\n")[2]
        text += dict(question.evidence).get("Conversation", "")[-200:]
        return {"score": zlib.crc32(text.encode()) % 101 / 100, "reasoning": ""}

    async def open_workshop(self, mounts=()):
        self.workshop = await super().open_workshop(mounts)
        return self.workshop


def claw_arguments(spec, seen, attempt):
    """Ids come from earlier results, so that most calls succeed."""
    fallbacks = {"string": "2026-03-02", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
    arguments = {}
    for name in spec.parameters.get("required", []):
        kind, found = spec.parameters["properties"][name]["type"], re.findall(rf'"{name}": "([^"\\]+)"', seen)
        arguments[name] = found[attempt % len(found)] if found and kind == "string" else fallbacks[kind]
    return arguments


async def test_claw_eval():
    root = checkout("HS_JAX_CLAW_EVAL", "claw-eval/claw-eval")
    catalog, settings = Catalog(str(root), TaskSettings()), SandboxSettings()
    catalog.fingerprint()
    offline = [key for key, wanted in catalog.needs.items() if not any("live web" in need for need in wanted)]
    assert (len(catalog.entries), len(offline)) == (161, 136)
    ours, theirs = {}, {}

    async def compare(key):
        async with ClawStage(settings) as stage, make_sandbox(settings, "/workspace") as sandbox:
            task = catalog.load(key, stage)
            definition = yaml.safe_load((root / "tasks" / task.id / "task.yaml").read_text())
            before = await prepare_workspace(task, sandbox)
            await put_files(sandbox, SOLUTIONS)
            # Most tasks forbid some tool that changes things. One in five tries them all.
            harmless = re.compile("list|get|search|extract|draft|history")
            tools = [tool for tool in task.tools if offline.index(key) % 5 == 0 or harmless.search(tool.spec.name)]
            transcript, calls, failed, seen = [], [], [], ""
            for tool, attempt in itertools.product(tools, range(2)):
                arguments = claw_arguments(tool.spec, seen, attempt)
                result = await tool(arguments, sandbox)
                transcript += used(tool.spec.name, arguments, result.text)
                calls.append([tool.endpoint.tool_name, arguments])
                failed.append(bool(result.exit_code))
                seen += result.text
            reply = f"{definition.get('reference_solution', '')}\n{definition.get('judge_rubric', '')}"
            grade, _ = await grade_workspace(task, sandbox, [*transcript, Message("assistant", reply)], before)
            assert not grade.crashed, grade.output
            assert needs.JUDGE in task.needs or not stage.asked, key
            snapshot = {}
            await put_files(sandbox, task.grader_files)
            for command in definition.get("env_snapshot_commands", []):
                ran = await sandbox.run(["sh", "-c", command], seconds=10)
                streams = {"stdout": ran.stdout.decode(), "stderr": ran.stderr.decode()}
                snapshot[f"cmd:{command}"] = {"exit_code": ran.exit_code, **streams}
            given = json.dumps([task.id, task.prompt, calls, reply, snapshot]).encode()
            theirs[key] = last_json(await stage.workshop.run(CLAW_EVAL, seconds=300, stdin=given))
            ours[key] = [grade.reward, failed]

    await map_concurrently(compare, offline, os.cpu_count())
    assert ours == theirs
    assert len({reward for reward, _ in ours.values()}) > 60


OFFICEQA = """
import json, sys
sys.path.insert(0, "/opt/owners")
from reward import score_answer
print(json.dumps([score_answer(*pair) for pair in json.load(sys.stdin)]))
"""


async def test_officeqa():
    root, random = checkout("HS_JAX_OFFICEQA", "databricks/officeqa"), Random(0)
    numbers = [
        "0",
        "8",
        "152",
        "260",
        "152,260",
        "152260",
        "12.5",
        "12.50",
        "1977",
        "2,003",
        "(12.5)",
        "(1977)",
        "-12.5",
    ]
    words = ["million", "billions", "b", "k", "percent", "March", "march of", "Trust (OASI) Fund", "trust fund", "<b>"]
    pieces = [*numbers * 2, *words, "%", "$", "($8)", "\N{MINUS SIGN}", '"', "[", "]", "\n", "."]

    def phrase(parts):
        text = random.choice([" ", ", ", ",", ""]).join(parts)
        return random.choice(["{}", "{}", "[{}]", "It is [{}] in all"]).format(text)

    pairs = []
    for _ in range(30_000):
        gold = random.choices(pieces, k=random.randint(1, 3))
        answer = [part if random.random() < 0.85 else random.choice(pieces) for part in gold]
        answer += random.choices(pieces, k=random.random() < 0.2)
        wrapper = random.choice(["{}", "So:\n<final_answer>1</final_answer>\n<FINAL_ANSWER> {} </FINAL_ANSWER>"])
        if (expected := phrase(gold)).strip():
            pairs.append((expected, wrapper.format(phrase(answer[:: random.choice([1, 1, -1])]))))
    async with make_sandbox(SandboxSettings(mounts=f"{root}:/opt/owners"), "/root/workspace") as sandbox:
        theirs = last_json(
            await sandbox.run(["python3", "-c", OFFICEQA], seconds=300, stdin=json.dumps(pairs).encode())
        )
    assert [pair for pair, score in zip(pairs, theirs, strict=True) if is_correct(*pair) != score] == []
    assert 0.2 < sum(theirs) / len(theirs) < 0.8
