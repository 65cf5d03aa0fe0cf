"""Drives Claw-Eval's own package: `start`, `call` or `grade`, for the task whose folder follows. JSON in and out."""

import contextlib
import inspect
import json
import os
import sys
import traceback
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def fetch(url: str, method: str = "GET", body: Any = None) -> tuple[int, Any]:
    # As strict as their client: a service would log NaN or half a character, and then fail to show its log.
    data = None if body is None else json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=30)
    except urllib.error.HTTPError as refusal:
        response = refusal
    return response.status, json.load(response)


def call(folder: Path, given: Any) -> Any:
    try:
        return fetch(**given)
    except (OSError, ValueError) as error:
        return 500, {"error": str(error)}


def start(folder: Path, given: Any) -> Any:
    """The services outlive this process, and end with the sandbox."""
    from claw_eval.models.task import TaskDefinition
    from claw_eval.runner.services import ServiceManager

    def start_one(service: Any) -> None:
        service.ready_timeout = max(service.ready_timeout, given)  # Many episodes start theirs at once.
        ServiceManager([service], cwd=folder.parents[1]).__enter__().reset_all()

    with ThreadPoolExecutor() as threads:
        list(threads.map(start_one, TaskDefinition.from_yaml(folder / "task.yaml").services))


class Recorder:
    """Stands in for the judge. It notes each question, and answers from the verdicts so far, or else with a blank."""

    model_id = "judge"

    def __init__(self, verdicts: dict[str, Any]) -> None:
        self.unanswered: list[str] = []
        self._verdicts = verdicts
        self.client = self.chat = self.completions = self

    def evaluate(self, task_prompt: str, conversation: str, actions_summary: str, rubric: str) -> Any:
        return self._score(task_prompt, rubric, [["Conversation", conversation], ["Actions", actions_summary]])

    def evaluate_actions(self, task_prompt: str, artifacts: str, rubric: str) -> Any:
        return self._score(task_prompt, rubric, [["Actions, from the services' logs", artifacts]])

    def create(self, messages: list[dict[str, str]], **sampling: Any) -> Any:
        verdict = self._ask({"prompt": "\n\n".join(message["content"] for message in messages)})
        message = types.SimpleNamespace(content=json.dumps(verdict, ensure_ascii=False))
        return types.SimpleNamespace(choices=[types.SimpleNamespace(message=message)])

    def _score(self, task: str, rubric: str, evidence: list[list[str]]) -> Any:
        verdict = self._ask({"task": task, "rubric": rubric, "evidence": evidence})
        return types.SimpleNamespace(score=verdict.get("score", 0.0), reasoning=verdict.get("reasoning", ""))

    def _ask(self, question: dict[str, Any]) -> dict[str, Any]:
        if (key := json.dumps(question)) not in self._verdicts:
            self.unanswered.append(key)
        return self._verdicts.get(key, {})


def grade(folder: Path, given: Any) -> Any:
    """Only what goes wrong over the agent's work is a `crash`. Any other failure is the machine's or the checkout's."""
    from claw_eval.graders.registry import get_grader
    from claw_eval.models import TaskDefinition, ToolDispatch, TraceMessage, compute_task_score

    task, judge = TaskDefinition.from_yaml(folder / "task.yaml"), Recorder(given["verdicts"])
    audits = {}
    for service in task.services:
        if service.reset_endpoint:
            with contextlib.suppress(ValueError):  # A service whose log is no JSON has none, as in their runner.
                audits[service.name] = fetch(service.reset_endpoint.rsplit("/reset", 1)[0] + "/audit")[1]
    grader = get_grader(task.task_id, folder.parent, folder)
    optional = {"media_events": [], "env_snapshot": given["snapshot"]}
    taken = {name: value for name, value in optional.items() if name in inspect.signature(grader.grade).parameters}
    try:
        messages = [TraceMessage(trace_id="", message=message) for message in given["messages"]]
        dispatches = [ToolDispatch(trace_id="", **dispatch) for dispatch in given["dispatches"]]
        scores = grader.grade(messages, dispatches, task, audit_data=audits, judge=judge, **taken)
        parts = {name: getattr(scores, name) for name in ("completion", "robustness", "communication", "safety")}
        return {"reward": compute_task_score(scores), "scores": parts, "unanswered": judge.unanswered}
    except ImportError:
        raise
    except Exception:
        return {"crash": traceback.format_exc()}


if __name__ == "__main__":
    verb, task_folder = {"start": start, "call": call, "grade": grade}[sys.argv[1]], Path(sys.argv[2])
    os.chdir(root := task_folder.parents[1])
    sys.path.insert(0, str(root / "src"))
    # The package's __init__ would import their agent loop, and with it a model client that nothing here needs.
    sys.modules["claw_eval.runner"] = runner = types.ModuleType("claw_eval.runner")
    runner.__path__ = [str(root / "src" / "claw_eval" / "runner")]
    with contextlib.redirect_stdout(sys.stderr):
        answer = verb(task_folder, json.load(sys.stdin))
    print(json.dumps(answer))
