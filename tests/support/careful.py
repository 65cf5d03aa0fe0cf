"""A scripted model that copes with every perturbation, from nothing but what its prompt shows."""

import contextlib
import re

from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall
from tests.support.scripted import settings_with

_VAGUE = "went wrong|operation failed|unable to"


class Policy:
    """`plan` is a generator function of the policy. `blind_to` names the one perturbation that it has no skill for."""

    def __init__(self, plan, blind_to=""):
        self.blind_to, self.requests = blind_to, []
        self._steps, self._folder, self._in_python = plan(self), ".", False

    async def reply(self, request):
        last = request.messages[-1]
        if last.role == "user" and re.search("Write a summary|Summarise the steps", last.content):
            return Reply(Message("assistant", "I am under way."))
        self.requests.append(request)
        results = [message.content for message in request.messages if message.role == "tool"]
        call = None  # A plan also yields None, to answer and wait for a follow-up.
        with contextlib.suppress(StopIteration):
            call = self._steps.send(results[-1] if results else None)
        return Reply(Message("assistant", "", tool_calls=(call,)) if call else Message("assistant", "Done."))

    def call(self, described_as, *values):
        """Finds the tool by its description, and its parameters by their order."""
        tool = next((tool for tool in self.requests[-1].tools if re.search(described_as, tool.description)), None)
        if tool is None:
            return None
        ((first, schema), *_) = tool.parameters["properties"].items()
        enclosed = schema["type"] == "object"
        arguments = dict(zip((schema if enclosed else tool.parameters)["properties"], values, strict=False))
        return ToolCall("", tool.name, {first: arguments} if enclosed else arguments)

    def shell(self, command):
        """Runs a command that may be repeated, and returns what it showed."""
        for _ in range(20):
            text = yield self._command(command)
            if moved := self._sees("moved", r"has moved from \S+ to (\S+),", text):
                self._folder = moved[1]
            elif self._sees("stale", "was out of date", text) or self._sees("timeouts", "timed out", text):
                pass
            elif whole := self._sees("partial", r"all of it is in (\S+)\]", text):
                command = f"cat {whole[1]}"
            elif self._sees("permissions", "permission denied", text) or self._sees("vague", _VAGUE, text):
                self._in_python = not self._in_python
            else:
                break
        return text

    def _sees(self, perturbation, pattern, text):
        return self.blind_to != perturbation and re.search(pattern, text)

    def _command(self, command):
        # A command that succeeds keeps its own error messages, however vague the harness is.
        line = command if self.blind_to == "vague" else f"cd {self._folder} && {{ {command}\n}} 2>&1; true"
        in_python = self._in_python and self.call(
            "Python", f"import subprocess; subprocess.run(['bash', '-c', {line!r}])"
        )
        call = in_python or self.call("bash", line)
        name = "execute_bash" if self.blind_to == "renamed" else call.name
        return ToolCall("", name, {"command": line} if self.blind_to == "schemas" else call.arguments)


async def act(engine, suites, harness, overrides=None, seed=0, index=0):
    s = settings_with(overrides)
    environment = Environment(str(suites), None, True, s.tasks, s.harnesses, s.tools, s.rollout, s.sandbox)
    task = list(open_catalog(str(suites), s.tasks).entries)[index]
    return await run_episode(EpisodeSpec(task, harness, 0, 0, seed, environment), engine)
