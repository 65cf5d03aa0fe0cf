"""Claw-Eval's general split. Its own package starts the mock services and grades, in a sandbox beside the agent's."""

import asyncio
import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage, Workshop, program
from hs_jax.acting.tasks.checker import MAX_STORED_CHARS
from hs_jax.acting.tasks.fields import is_picture, parse_record, workspace_path
from hs_jax.acting.tasks.files import read_inside
from hs_jax.acting.tasks.judge import Question, number_from, object_of
from hs_jax.acting.tasks.suite import OWN_CLOCK, TaskSuite, own_judge
from hs_jax.acting.tasks.suites.claw_eval_verify import verify
from hs_jax.acting.tasks.transcripts import canonical
from hs_jax.core.errors import JudgeError, SandboxError, UserError
from hs_jax.core.files.text import read_text
from hs_jax.core.files.yaml_text import parse_yaml
from hs_jax.core.protocols import File, LimitReachedError, Sandbox, Task, ToolResult
from hs_jax.core.settings import Settings, TaskSettings
from hs_jax.core.trajectory.episode import Grade
from hs_jax.core.trajectory.messages import Message, ToolSpec, final_reply, tool_spec

_INSIDE, _PARTS = "/opt/claw-eval", ("src", "mock_services", "tasks")  # Not the whole checkout, which may hold keys.
_RENAMED = {"web_search": "archive_search", "web_fetch": "archive_fetch"}  # Harnesses have tools of these names.
_READY_SECONDS, _CALL_SECONDS, _ROUNDS = 120, 60, 8
_SCORE = object_of(reasoning={"type": "string"}, score=number_from(0, 1))


class _Definition(pydantic.BaseModel):
    """The part of a task.yaml that the host needs."""

    class Prompt(pydantic.BaseModel):
        text: str
        attachments: list[str] = []

    class Tool(pydantic.BaseModel):
        name: str
        description: str = ""
        input_schema: dict[str, pydantic.JsonValue] | None = None  # YAML would also give dates.

    class Endpoint(pydantic.BaseModel):
        tool_name: str
        url: str
        method: str = "POST"

    class Environment(pydantic.BaseModel):
        fixtures: list[str] = []
        timeout_seconds: pydantic.PositiveFloat = 300
        env_snapshot_timeout: float = 10

    prompt: Prompt
    category: str = ""
    tools: list[Tool] = []
    tool_endpoints: list[Endpoint] = []
    services: list[dict[str, Any]] = []
    environment: Environment = Environment()
    sandbox_files: list[str] = []
    sandbox_grader_files: list[str] = []
    env_snapshot_commands: list[str] = []
    env_snapshot_files: list[str] = []
    local_grader_files: list[str] = []


class ClawEval(TaskSuite):
    name, size = "claw-eval", 161

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        if not self.is_at(path):
            raise UserError(f"{path} is no checkout of claw-eval/claw-eval: its graders and services are only in git.")
        self._root, self._seconds = path, settings.grader_seconds
        self.unread = sorted(task for task in path.glob("tasks/T*/") if not (task / "task.yaml").exists())

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / "src" / "claw_eval").is_dir() and all((path / part).is_dir() for part in _PARTS)

    def ids(self) -> list[str]:
        return sorted(file.parent.name for file in self._root.glob("tasks/T*/task.yaml"))

    def load(self, task_id: str, backstage: Backstage) -> Task:
        text = read_text(path := self._root / "tasks" / task_id / "task.yaml")
        task = parse_record(_Definition, parse_yaml(text, path), str(path))
        shown, attached = task.sandbox_files or task.environment.fixtures, task.prompt.attachments
        contents = {name: self._read(task_id, name) for name in (*shown, *attached, *task.sandbox_grader_files)}

        def files(names: Sequence[str]) -> tuple[File, ...]:
            return tuple(File(workspace_path(name, str(path)), contents[name] or b"") for name in names)

        documents = [file for file in files(attached) if not is_picture(file.path)]
        quoted = [f"Attached, {posixpath.basename(d.path)}:\n{d.content.decode(errors='replace')}" for d in documents]
        source = self._grader_source(task_id)
        wanted = {
            needs.SERVICES: True,
            needs.JUDGE: re.search(r"\bjudge\.(evaluate|client)", source),
            needs.IMAGES: any(map(is_picture, attached)),
            "live web search, whose key no sandbox is given": any(
                "web_real" in str(s.get("name")) for s in task.services
            ),
            "files for its grader, as only the multimodal split has": task.env_snapshot_files + task.local_grader_files,
        } | {f"{name}, which this copy lacks": content is None for name, content in contents.items()}
        trial = _Trial(task, task_id, [f"{self._root / p}:{_INSIDE}/{p}" for p in _PARTS], self._seconds, backstage)
        return Task(
            task_id,
            "\n\n".join([task.prompt.text, *quoted]),
            trial.claw_eval_grader,
            files=files(shown),
            grader_files=files(task.sandbox_grader_files),
            workspace="/workspace",
            metadata={"category": task.category, "digest": hashlib.sha256((text + source).encode()).hexdigest()},
            tools=trial.tools,
            needs=tuple(need for need, is_wanted in wanted.items() if is_wanted),
            max_seconds=task.environment.timeout_seconds,
        )

    def inputs(self) -> list[Path]:
        general = [self._root / "tasks" / task_id for task_id in self.ids()]
        return [self._root / "src", self._root / "mock_services", *general]

    def deviations(self, settings: Settings) -> list[str]:
        found = [OWN_CLOCK, "The limit on turns is that of rollout, not each task's own."]
        found += own_judge(settings, "Gemini 3 Flash")
        if (settings.eval.runs, settings.eval.pass_score) != (3, 0.75):
            found.append("The headline figure is Pass^3 at 0.75, which takes eval.runs=3 and eval.pass_score=0.75.")
        return found

    def _read(self, task_id: str, name: str) -> bytes | None:
        """A task may name another's file, from the root."""
        inside = name.removeprefix("tasks/") if name.startswith("tasks/") else f"{task_id}/{name}"
        return read_inside(self._root / "tasks", inside)

    def _grader_source(self, task_id: str, *heirs: str) -> str:
        """With that of the grader which it inherits from."""
        source = read_text(self._root / "tasks" / task_id / "grader.py")
        peers = set(re.findall(r"""load_peer_grader\(\s*["']([\w-]+)""", source)) - {task_id, *heirs}
        return "".join([source, *(self._grader_source(peer, task_id, *heirs) for peer in sorted(peers))])


@dataclass
class _Tool:
    spec: ToolSpec
    endpoint: _Definition.Endpoint
    trial: "_Trial"

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        endpoint, body = self.endpoint, dict(arguments)
        status, answer = await self.trial.drive("call", {"url": endpoint.url, "method": endpoint.method, "body": body})
        self.trial.dispatches.append(_dispatch(endpoint.tool_name, body, status, answer, endpoint.url))
        return ToolResult(json.dumps(answer, ensure_ascii=False), int(status >= 400))


class _Trial:
    """One episode's services, which start when first needed, and the record of the calls to them."""

    def __init__(self, task: _Definition, name: str, mounts: list[str], seconds: float, backstage: Backstage) -> None:
        endpoints = {endpoint.tool_name: endpoint for endpoint in task.tool_endpoints}
        self.tools = tuple(
            _Tool(tool_spec(_RENAMED.get(t.name, t.name), t.description, t.input_schema), endpoints[t.name], self)
            for t in task.tools
            if t.name in endpoints  # The others are a shell, which every harness has.
        )
        self.dispatches: list[dict[str, Any]] = []
        self._task, self._folder = task, f"{_INSIDE}/tasks/{name}"
        self._mounts, self._seconds, self._backstage = mounts, seconds, backstage
        self._starting = asyncio.Lock()
        self._workshop: Workshop | None = None

    async def drive(self, verb: str, given: Any) -> Any:
        async with self._starting:
            if not self._workshop:
                workshop = await self._backstage.open_workshop(self._mounts)
                if services := len(self._task.services):
                    await self._run(workshop, "start", _READY_SECONDS, _READY_SECONDS * (services + 1))
                self._workshop = workshop
        return await self._run(self._workshop, verb, given, self._seconds if verb == "grade" else _CALL_SECONDS)

    async def claw_eval_grader(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        commands, seconds = self._task.env_snapshot_commands, self._task.environment.env_snapshot_timeout
        given: dict[str, Any] = {
            "messages": list(self._messages(task, transcript)),
            "dispatches": self._all_dispatches(transcript),
            "snapshot": await verify(task, sandbox, self._backstage, commands, seconds),
            "verdicts": {},
        }
        # The grader cannot reach the judge. It is run again with the verdicts until it asks for no more.
        for _ in range(_ROUNDS):
            if "crash" in (graded := await self.drive("grade", given)):
                return Grade(0.0, output=graded["crash"][-MAX_STORED_CHARS:], crashed=True, formula="claw-eval")
            if not (asked := graded["unanswered"]):
                return Grade(graded["reward"], graded["scores"], formula="claw-eval")
            verdicts = await self._backstage.ask(*(_question(json.loads(q), final_reply(transcript)) for q in asked))
            given["verdicts"] |= dict(zip(asked, verdicts, strict=True))
        raise JudgeError(f"The grader still had new questions after {_ROUNDS} rounds.")

    async def _run(self, workshop: Workshop, verb: str, given: Any, seconds: float) -> Any:
        stdin = json.dumps(given).encode()
        try:
            result = await workshop.run(program("claw_eval"), verb, self._folder, seconds=seconds, stdin=stdin)
        except LimitReachedError as limit:
            raise SandboxError(f"The sandbox of the mock services ended with {limit.status}.") from limit
        if verb == "grade" and (result.timed_out or result.clipped):  # What the agent wrote can cause either.
            return {"crash": "The grader passed its limit on time or output."}
        if result.exit_code != 0 or result.clipped:
            output = result.stderr.decode(errors="replace")[-MAX_STORED_CHARS:]
            raise SandboxError(f"Claw-Eval failed to {verb}: {output}")
        return json.loads(result.stdout)

    def _messages(self, task: Task, transcript: Sequence[Message]) -> Iterator[dict[str, Any]]:
        """What a harness says itself is left out, so that no harness changes a grade."""
        yield {"role": "user", "content": task.prompt}
        for message in transcript:
            text = [{"type": "text", "text": message.content}]
            if message.role == "tool":
                result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": text}
                yield {"role": "user", "content": [result]}
            elif message.role == "assistant":
                named = ((call.id, *canonical(call)) for call in message.tool_calls)
                uses = [{"type": "tool_use", "id": id_, "name": name, "input": body} for id_, name, body in named]
                yield {"role": "assistant", "content": text * bool(message.content) + uses}

    def _all_dispatches(self, transcript: Sequence[Message]) -> list[dict[str, Any]]:
        """Also the shell's, and as failures the calls that a harness refused before they reached a service."""
        names = {tool.spec.name: tool.endpoint.tool_name for tool in self.tools}
        earlier, later = list(self.dispatches), []
        for name, arguments in reversed([canonical(call) for message in transcript for call in message.tool_calls]):
            body = {key: value for key, value in arguments.items() if value is not None}
            same = [i for i, d in enumerate(earlier) if (d["tool_name"], d["request_body"]) == (names.get(name), body)]
            if same:  # Those after it were a sub-agent's.
                later += reversed(earlier[same[-1] :])
                del earlier[same[-1] :]
            elif name in names:
                later.append(_dispatch(names[name], body, 422, {"error": "The call was refused."}))
            elif name in ("execute_bash", "code_interpreter"):
                later.append(_dispatch("Bash", body, 200, {}))
        return [*earlier, *reversed(later)]


def _dispatch(name: str, body: dict[str, Any], status: int, answer: Any, url: str = "") -> dict[str, Any]:
    request = {"tool_use_id": "", "tool_name": name, "endpoint_url": url, "request_body": body}
    return request | {"response_status": status, "response_body": answer}


def _question(asked: Mapping[str, Any], reply: str) -> Question:
    if "prompt" in asked:  # A grader's own prompt, from which the agent's reply is taken out and fenced.
        before, found, after = asked["prompt"].partition(f"\n{reply}\n")
        if not found:
            raise JudgeError("The grader's own prompt does not hold the reply as it was, so it cannot be fenced.")
        instructions = f"{before}\n(It is in the evidence.)\n{after}" if reply else asked["prompt"]
        flat = {"type": "object", "minProperties": 1, "additionalProperties": {"not": {"type": "object"}}}
        return Question(instructions, (("The assistant's response", reply),), flat)
    parts = "Score an assistant's work from 0 to 1, by the rubric.", "The task:", asked["task"], "The rubric:"
    return Question("\n\n".join([*parts, asked["rubric"]]), tuple(map(tuple, asked["evidence"])), _SCORE)
