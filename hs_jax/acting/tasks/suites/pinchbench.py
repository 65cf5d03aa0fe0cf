"""PinchBench: a Markdown file a task, graded by the Python in it, by a judge, or by both."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, Field

from hs_jax.acting.tasks import needs
from hs_jax.acting.tasks.backstage import Backstage, program
from hs_jax.acting.tasks.checker import MAX_STORED_CHARS
from hs_jax.acting.tasks.evidence import copy_out
from hs_jax.acting.tasks.fields import WORKSPACE, inline_file, is_picture, parse_record, workspace_path
from hs_jax.acting.tasks.files import read_inside
from hs_jax.acting.tasks.judge import Question, number_from, object_of
from hs_jax.acting.tasks.scores import SCORE_RULE, wrapper_score
from hs_jax.acting.tasks.suite import OWN_CLOCK, TaskSuite, own_judge
from hs_jax.acting.tasks.transcripts import as_in_openclaw, call_as_text, openclaw_events
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import read_text
from hs_jax.core.files.yaml_text import parse_yaml
from hs_jax.core.protocols import File, FollowUp, Sandbox, Task
from hs_jax.core.settings import Settings, TaskSettings
from hs_jax.core.trajectory.episode import MAX_SCORE, Grade
from hs_jax.core.trajectory.messages import Message

# Besides the research tasks. The files do not say so.
_ONLINE = ("codebase_navigation", "earnings_analysis", "financial_ratio_calculation", "video_transcript_extraction")
_TEMPLATE = "task_XX_name"
_PERSONA = {f"{name}.md" for name in ("AGENTS", "BOOTSTRAP", "HEARTBEAT", "IDENTITY", "SOUL", "TOOLS", "USER")}
_JUDGING = (
    "Grade an agent's work on a task. Score each criterion of the rubric from 0 to 1, and give their mean as the "
    "total. Be strict: work that is merely acceptable earns 0.6 to 0.7, and needless steps or words cost points."
)
_VERDICT = object_of(scores={"type": "object", "additionalProperties": number_from(0, 1)}, total=number_from(0, 1))


class _Manifest(pydantic.BaseModel):
    categories: dict[str, list[str] | None] = {}
    run_first: list[str] = []
    tasks: list[str] = []


class _Inline(pydantic.BaseModel):
    path: str
    content: str


class _Asset(pydantic.BaseModel):
    source: str
    path: str = Field(validation_alias="dest")


class _Session(pydantic.BaseModel):
    prompt: str = Field(min_length=1, validation_alias=AliasChoices("prompt", "message"))
    new_session: bool = False


class _FrontMatter(pydantic.BaseModel):
    category: str = ""
    grading_type: Literal["automated", "llm_judge", "hybrid"] = "automated"
    grading_weights: dict[str, Annotated[float, Field(ge=0, le=MAX_SCORE)]] | None = None
    workspace_files: list[_Inline | _Asset] | None = None
    sessions: list[str | _Session] | None = None
    prerequisites: list[str] | None = None
    timeout_seconds: pydantic.PositiveFloat = 120

    @property
    def judge_share(self) -> float:
        code, judge = ((self.grading_weights or {}).get(part, 0.5) for part in ("automated", "llm_judge"))
        hybrid = judge / (code + judge) if code + judge else 0.5
        return {"automated": 0.0, "llm_judge": 1.0, "hybrid": hybrid}[self.grading_type]


class PinchBench(TaskSuite):
    name, size = "pinchbench", 147

    def __init__(self, path: Path, settings: TaskSettings) -> None:
        self._folder = path / "tasks" if (path / "tasks").is_dir() else path
        self._assets, self._seconds = self._folder.parent / "assets", settings.grader_seconds
        file = self._folder / "manifest.yaml"
        listed = parse_record(_Manifest, parse_yaml(read_text(file), file) if file.exists() else {}, str(file))
        self._categories = {task: category for category, tasks in listed.categories.items() for task in tasks or ()}
        found = sorted({task.stem for task in self._folder.glob("task_*.md")} - {_TEMPLATE})
        self._ids = list(dict.fromkeys([*listed.run_first, *(self._categories or listed.tasks or found)]))
        files = sorted(self._folder.rglob("task_*.md"))
        self.unread = [
            file for file in files if str(file.relative_to(self._folder))[:-3] not in (*self._ids, _TEMPLATE)
        ]

    @staticmethod
    def is_at(path: Path) -> bool:
        files = (*path.glob("task_*.md"), *path.glob("tasks/task_*.md"))
        return any(read_text(file).lstrip().startswith("---") for file in files)

    def ids(self) -> list[str]:
        return self._ids

    def load(self, task_id: str, backstage: Backstage) -> Task:
        path = self._folder / f"{task_id}.md"
        front, sections = _parse(path)
        sessions = [_Session(prompt=s) if isinstance(s, str) and s else s for s in front.sessions or ()]
        turns = [FollowUp(s.prompt, s.new_session) for s in sessions if isinstance(s, _Session)]
        if not (prompt := turns[0].prompt if turns else sections.get("Prompt")):
            raise UserError(f"{path} has no section ## Prompt.")
        fence = re.search("```python(.*?)```", sections.get("Automated Checks", ""), re.DOTALL)
        if front.judge_share < 1 and not fence:
            raise UserError(f"{path} is graded by code, but has no python block under ## Automated Checks.")
        code = fence[1].strip() if fence and front.judge_share < 1 else ""
        files, lacking = self._files(front, str(path))
        category = self._categories.get(task_id, front.category)
        wanted = {
            needs.JUDGE: front.judge_share > 0,
            needs.NETWORK: category.lower() == "research" or task_id.removeprefix("task_") in _ONLINE,
            needs.IMAGES: any(is_picture(item.path) for item in front.workspace_files or ()),
            needs.YAML: "import yaml" in code,
            needs.PYTEST: re.search(r"""["']-m["'], *["']pytest""", code),
            needs.GIT: "subprocess" in code and re.search(r"""["']git\b""", code),
            f"{', '.join(front.prerequisites or ())}, which hs-jax does not set up": front.prerequisites,
            "a tool that generates images": "generate_image" in code,
        }
        brief = [
            f"The task:\n{sections.get('Prompt') or prompt}",
            f"What is expected:\n{sections.get('Expected Behavior', '')}",
            f"The rubric:\n{sections.get('LLM Judge Rubric') or sections.get('Grading Criteria', '')}",
        ]
        return Task(
            task_id,
            prompt,
            PinchBenchGrader(code, "\n\n".join([_JUDGING, *brief]), front.judge_share, self._seconds, backstage),
            files=files,
            workspace=WORKSPACE,
            metadata={"category": category, "judge_share": front.judge_share, "grading": [code, *brief]},
            follow_ups=tuple(turns[1:]),
            needs=(*(need for need, is_wanted in wanted.items() if is_wanted), *lacking),
            max_seconds=front.timeout_seconds,
        )

    def first_files(self, task_id: str, task: Task) -> list[File]:
        return [File(file.path.removesuffix("/"), file.content) for file in task.files]

    def inputs(self) -> list[Path]:
        return [self._folder, self._assets]

    def deviations(self, settings: Settings) -> list[str]:
        return [
            OWN_CLOCK,
            "A follow-up in the same conversation starts the harness again, with the exchange so far in its prompt.",
            *own_judge(settings, "Claude Haiku 4.5"),
        ]

    def _files(self, front: _FrontMatter, where: str) -> tuple[tuple[File, ...], list[str]]:
        """Only the assets that a task names: the folder also holds answer keys."""
        files, lacking = [], []
        for item in front.workspace_files or ():
            if isinstance(item, _Inline):
                files.append(inline_file(item.path, item.content, where))
            elif (content := read_inside(self._assets, item.source)) is not None:
                files.append(File(workspace_path(item.path, where), content))
            else:
                lacking.append(f"assets/{item.source}, which this copy lacks")
        return tuple(files), lacking


def _parse(path: Path) -> tuple[_FrontMatter, dict[str, str]]:
    """A heading ends a section even inside a code block, as in the owners' loader."""
    # YAML is given the first --- too, so that its line numbers are the file's.
    if not (match := re.match(r"(\s*---[ \t]*\n.*?)\n---[ \t]*\n(.*)", read_text(path), re.DOTALL)):
        raise UserError(f"{path} does not start with front matter between two lines of ---.")
    _, *parts = re.split(r"^##[ \t]+(.+)$", match[2], flags=re.MULTILINE)
    sections = {title.strip(): text.strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}
    return parse_record(_FrontMatter, parse_yaml(match[1], path), str(path)), sections


@dataclass(frozen=True)
class PinchBenchGrader:
    code: str
    instructions: str
    judge_share: float
    seconds: float
    backstage: Backstage

    async def __call__(self, task: Task, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        checked = await self.check(sandbox, transcript) if self.code else Grade(0.0, formula="pinchbench")
        if checked.crashed or not self.judge_share:
            return checked
        files = [(f"File {file.path}", _text(file)) for file in await copy_out(sandbox, ".", _is_shown)]
        evidence = [("Transcript", "\n".join(_digest(transcript))), *(file for file in files if file[1])]
        [verdict] = await self.backstage.ask(Question(self.instructions, tuple(evidence), _VERDICT))
        scores = checked.scores | {f"judge.{name}": float(score) for name, score in verdict["scores"].items()}
        scores |= {"judge": float(verdict["total"])} | ({"code": checked.reward} if self.code else {})
        reward = (1 - self.judge_share) * checked.reward + self.judge_share * verdict["total"]
        return Grade(reward, scores, checked.output, formula="pinchbench")

    async def check(self, sandbox: Sandbox, transcript: Sequence[Message]) -> Grade:
        given = json.dumps([self.code, openclaw_events(transcript, as_in_openclaw), sandbox.workspace])
        command = ["python3", "-I", "-c", program("pinchbench")]
        result = await sandbox.run(command, seconds=self.seconds, stdin=given.encode(), cwd="/")
        output = result.stderr.decode(errors="replace")[-MAX_STORED_CHARS:]
        if scored := wrapper_score(result.stdout.decode(errors="replace")):
            return Grade(*scored, output, formula="pinchbench")
        if result.exit_code == 0:
            output += f"\nThat is no score. grade must return a dict of numbers. {SCORE_RULE}"
        return Grade(0.0, output=output or "The checker was stopped.", crashed=True, formula="pinchbench")


def _is_shown(path: str) -> bool:
    parts = path.split("/")
    hidden = any(part.startswith(".") or part in ("skills", "node_modules", "__pycache__") for part in parts)
    return not hidden and parts[-1] not in _PERSONA


def _text(file: File) -> str:
    try:
        return file.content.decode() or "[This file is empty.]"
    except UnicodeDecodeError:
        return ""


def _digest(transcript: Sequence[Message]) -> Iterator[str]:
    def cut(value: Any) -> Any:
        return value[:200] if isinstance(value, str) else value

    for message in transcript:
        if message.content and message.role != "system":
            yield f"{message.role}: {message.content[: {'assistant': 2000, 'tool': 200}.get(message.role)]}"
        for name, arguments in map(as_in_openclaw, message.tool_calls):
            yield f"call: {call_as_text(name, {key: cut(value) for key, value in arguments.items()})}"
