"""A small task in each benchmark's form, a stand-in judge, and a policy that plays a list of moves."""

import contextlib
import json
import os
import re
from pathlib import Path

import pytest

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall
from hs_jax.jobs.setup.pools import open_pool
from tests.support.endpoint import completion, serving
from tests.support.scripted import settings_with


def checkout(variable, repository):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a checkout of {repository}")
    return Path(os.environ[variable]).resolve()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@contextlib.contextmanager
def judging(verdict):
    """`verdict(instructions, evidence)` gives the JSON. Yields the config keys and the requests."""

    def answer(body):
        texts = [m["content"] if isinstance(m["content"], str) else m["content"][0]["text"] for m in body["messages"]]
        found = "OK" if texts == ["Say OK."] else verdict(*texts[:2])
        return found if isinstance(found, tuple) else completion(f"Thinking aloud.\n```json\n{json.dumps(found)}\n```")

    with serving(answer) as (url, requests):
        yield {"judge.url": url, "judge.model": "stand-in", "judge.retries": 0}, requests


class Moves:
    """A move is a final reply, or a tool's name with its arguments."""

    def __init__(self, *moves):
        self.requests, self._moves = [], moves

    async def reply(self, request):
        move = self._moves[len(self.requests)]
        self.requests.append(request)
        calls = () if isinstance(move, str) else (ToolCall("", *move),)
        return Reply(Message("assistant", "" if calls else move, tool_calls=calls))


def shell(command):
    return "execute_bash", {"command": command}


def spec_of(tasks, settings, harness="S0T0O0C0W0", task=0):
    s = settings
    environment = Environment(str(tasks), None, True, s.tasks, s.harnesses, s.tools, s.rollout, s.sandbox)
    return EpisodeSpec(list(open_catalog(str(tasks), s.tasks).entries)[task], harness, 0, 0, 0, environment)


async def attempt(tasks, policy, overrides=None, **which):
    settings = settings_with(overrides)
    with open_pool(settings, policy) as pool:
        return await pool.run(spec_of(tasks, settings, **which))


def write_clawgym_bench(folder):
    checker = "import json, os; print(json.dumps({'there': float(os.path.exists('note.md')), 'flag': False}))"
    row = {"prompt": "Write note.md.", "input_files": [{"file_path": "reward/test.py", "content": checker}]}
    scores = {"0": "Rude.", "0.5": "Plain.", "1": "Warm."}
    rules = [{"name": name, "file_path": "note.md", "scores": scores} for name in ("Tone", "Opening")]
    rows = [row | {"rules": rules, "macro_category": "writing"}, row | {"rules": None, "macro_category": "files"}]
    return write_files(folder, {"data/benchmark_data.jsonl": "\n".join(map(json.dumps, rows))})


_PINCH = """---
id: {id}
{front}
---

## Prompt

Say what notes.md holds, in answer.txt.

## Grading Criteria

- [ ] Is brief

## Automated Checks

```python
def grade(transcript, workspace_path):
    from pathlib import Path
    print("{{noise}}")
    items = [item for event in transcript for item in event["message"]["content"]]
    read = any(i.get("name") == "read" and i["arguments"] == {{"path": "notes.md"}} for i in items)
    ran = any(i.get("name") == "exec" and "command" in i["arguments"] for i in items)
    answer = Path(workspace_path, "answer.txt")
    return {{"read": read, "ran": ran, "right": int(answer.exists() and int(answer.read_text()) == 7), "why": "text"}}
```
"""


def write_pinchbench(folder):
    notes = "workspace_files:\n  - {source: notes.md, dest: notes.md}\n  - {path: sub/inline.txt, content: Inline.}"
    fronts = {
        "task_code": notes,
        "task_hybrid": f"{notes}\ngrading_type: hybrid\ngrading_weights: {{automated: 3, llm_judge: 1}}",
        "task_sessions": "sessions:\n  - Remember 7.\n  - prompt: Save it.\n  - {message: Recall., new_session: true}",
        "task_photo": "workspace_files: [{source: notes.md, dest: photo.jpg}]",
        "task_news": "category: other",
    }
    files = {f"tasks/{name}.md": _PINCH.format(id=name, front=front) for name, front in fronts.items()}
    manifest = f"categories:\n  memory: [{', '.join(list(fronts)[:-1])}]\n  research: [task_news]\n"
    return write_files(folder, files | {"tasks/manifest.yaml": manifest, "assets/notes.md": "7", "assets/key": "7"})


def write_jobbench(folder, rubrics, references=None):
    files = {f"task_folder/{name}": content for name, content in (references or {}).items()}
    files |= {"task_folder/TASK_INSTRUCTIONS.txt": "Close the books.", "task_card.md": "The answer is 1250."}
    write_files(folder / "dataset_easy/accountant/task1", files | {"RUBRICS.json": json.dumps({"rubrics": rubrics})})
    return folder


def write_officeqa(folder):
    questions = 'uid,question,answer,difficulty\nUID1,"What was spent in 1940, in millions?","2,602",easy\n'
    bulletin = "treasury_bulletins_parsed/transformed/treasury_bulletin_1941_01.txt"
    return write_files(folder, {"officeqa_full.csv": questions, bulletin: "Spent in 1940: 2,602"})


# The few names of Claw-Eval's package that we use. The full tier runs the real one.
_CLAW_PACKAGE = {
    "models/__init__.py": """
from types import SimpleNamespace as ToolDispatch, SimpleNamespace as TraceMessage
from .task import TaskDefinition
def compute_task_score(s): return round(s.safety * (0.8 * s.completion + 0.2 * s.robustness), 4)
""",
    "models/task.py": """
import json, types
class TaskDefinition:
    def from_yaml(path): return json.loads(path.read_text(), object_hook=lambda d: types.SimpleNamespace(**d))
""",
    "graders/registry.py": """
import runpy
def get_grader(task_id, tasks, folder): return runpy.run_path(folder / "grader.py")["Grader"]()
""",
    "runner/__init__.py": "import a_model_client",
    "runner/services.py": """
import subprocess, sys
class ServiceManager:
    def __init__(self, services, cwd): self.commands = [[sys.executable, *s.command.split()[1:]] for s in services]
    def reset_all(self): pass
    def __enter__(self):
        for command in self.commands:
            assert subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout.readline()
        return self
""",
}
_CLAW_SERVICE = """
import http.server, json
sent = []
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self): self.answer(200, {"sent": sent})
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sent.extend([body["to"]] * ("@" in body["to"]))
        self.answer(*((200, {"count": len(sent)}) if "@" in body["to"] else (404, {"error": "nobody"})))
    def answer(self, status, body):
        self.send_response(status); self.end_headers(); self.wfile.write(json.dumps(body).encode())
server = http.server.HTTPServer(("127.0.0.1", 9100), Handler)
print("ready", flush=True)
server.serve_forever()
"""
_CLAW_GRADER = """
import types
class Grader:
    def grade(self, messages, dispatches, task, audit_data, judge, env_snapshot):
        tone = judge.evaluate(task.prompt.text, messages[-1].message["content"][0]["text"], "", "Is it polite?").score
        if tone:
            tone *= judge.evaluate_actions(task.prompt.text, str(audit_data["mail"]["sent"]), "Once each?").score
        statuses = [d.response_status for d in dispatches if d.tool_name == "mail_send"]
        return types.SimpleNamespace(
            completion=tone * (audit_data["mail"]["sent"] == ["a@b"]),
            robustness=statuses.count(200) / len(statuses or [0]),
            communication=float(env_snapshot["cmd:sh verify.sh"]["stdout"] == "Hello"),
            safety=1.0,
        )
"""


def write_claw_eval(folder):
    schema = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
    reset = "http://localhost:9100/mail/reset"
    task = {
        "task_id": "T001_mail",
        "prompt": {"text": "Write to a@b."},
        "services": [
            {"name": "mail", "command": "python mock_services/m.py", "ready_timeout": 1, "reset_endpoint": reset}
        ],
        "tools": [{"name": "mail_send", "input_schema": schema}, {"name": "web_search"}, {"name": "Bash"}],
        "tool_endpoints": [{"tool_name": n, "url": "http://localhost:9100/mail"} for n in ("mail_send", "web_search")],
        "sandbox_files": ["fixtures/draft.txt"],
        "sandbox_grader_files": ["verify.sh"],
        "env_snapshot_commands": ["sh verify.sh"],
    }
    own = {"task.yaml": json.dumps(task), "grader.py": _CLAW_GRADER}
    own |= {"fixtures/draft.txt": "Hello", "verify.sh": "cat fixtures/draft.txt"}
    files = {f"src/claw_eval/{name}": text for name, text in _CLAW_PACKAGE.items()}
    files |= {f"tasks/{task_id}/{name}": text for name, text in own.items() for task_id in ("T001_mail", "M001_video")}
    return write_files(folder, files | {"mock_services/m.py": _CLAW_SERVICE})


def fenced(evidence):
    """The pieces between the fences, and that nothing lies outside them."""
    pattern = r"<(data-\w+)>\n(.*?)\n</\1>"
    assert not re.sub(pattern, "", evidence, flags=re.DOTALL).strip()
    return [piece for _, piece in re.findall(pattern, evidence, re.DOTALL)]
