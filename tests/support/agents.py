"""Agents for tests: a tiny one on the standard library, and what a script needs to know of the real ones."""

import json

import pytest

from hs_jax.acting.harness.external.definition import load_definition
from hs_jax.acting.harness.external.install import is_installed
from tests.support.scripted import call

# It runs `bash` calls, and sends any other to the MCP server.
_TINY_AGENT = """
import json, os, subprocess, sys, urllib.request

def post(path, body):
    headers = {"x-api-key": os.environ["KEY"]}
    request = urllib.request.Request(os.environ["URL"] + path, json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))

messages = [{"role": "user", "content": sys.argv[1]}]
while True:
    reply = post("/v1/chat/completions", {"messages": messages, "tools": [{"name": "bash"}]})["choices"][0]["message"]
    messages.append(reply)
    for call in reply.get("tool_calls") or sys.exit():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        if name == "bash":
            result = subprocess.getoutput(arguments["cmd"])
        else:
            asked = {"id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
            result = post("/mcp", asked)["result"]["content"][0]["text"]
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
"""

_SHELLS = {
    "claude-code": ("Bash", "command"),
    "claude-code-bare": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "pi": ("bash", "command"),
    "gemini-cli": ("run_shell_command", "command"),
    "openclaw": ("exec", "command"),
    "opencode": ("bash", "command"),
    "qwen-code": ("run_shell_command", "command"),
}
IN_CI = ("claude-code", "claude-code-bare", "codex", "pi")


def write_tiny_agent(folder):
    (folder / "tiny.py").write_text(_TINY_AGENT)
    (folder / "tiny.py").chmod(0o644)
    (folder / "tiny.toml").write_text(
        f"command = {json.dumps(['python3', '/opt/tiny.py', '{{ prompt }}'])}\n"
        'environment = { URL = "{{ url }}", KEY = "{{ key }}" }\n'
        'mounts."/opt/tiny.py" = "tiny.py"\n'
        'canonical = { tools = { bash = "execute_bash" }, parameters = { cmd = "command" } }\n'
    )
    return str(folder / "tiny.toml")


def shell(agent, command):
    name, parameter = _SHELLS[agent]
    return call(name, **{parameter: command})


def real_agents(*names):
    """Parameters, each marked with the tier that has it."""
    marks = {name: pytest.mark.ci if name in IN_CI else pytest.mark.all_agents for name in names or _SHELLS}
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


def require(*names):
    for name in names:
        if not is_installed(load_definition(name).install):
            pytest.skip(f"run: hs-jax harness install {name}")
