"""Real episodes, in the configured sandbox and with the tasks' own graders, in which a script stands for the model."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.dispatch import call_for
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.factory import harness_for
from hs_jax.acting.harness.perturbed.harness import PerturbedHarness
from hs_jax.acting.harness.perturbed.interface import SHELL, plain_name
from hs_jax.acting.rollout.episode import Environment, EpisodeSpec
from hs_jax.acting.tasks.attempt import preview_attempt
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.design.sets import SETS
from hs_jax.core.protocols import Harness, ReplyRequest, ShownTool, Task
from hs_jax.core.settings import RolloutSettings, Settings
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
from hs_jax.jobs.setup.pools import open_pool

CLAIM = "The task is done, and I have checked the result."
_LIMITS = ("max_turns", "max_new_tokens", "max_prompt_tokens", "max_response_tokens")


@dataclass
class Script:
    """A `TextEngine` that makes its calls, one a turn, and then says `answer`."""

    calls: list[ToolCall]
    answer: str
    requests: list[ReplyRequest] = field(default_factory=list)

    async def reply(self, request: ReplyRequest) -> Reply:
        self.requests.append(request)
        if self.calls and request.tools:  # An agent may also ask for a title, without tools.
            return Reply(Message("assistant", "", tool_calls=(self.calls.pop(0),)))
        return Reply(Message("assistant", self.answer))


@dataclass(frozen=True)
class Take:
    episode: Episode
    requests: Sequence[ReplyRequest]

    @property
    def results(self) -> list[str]:
        return [message.content for message in self.episode.messages if message.role == "tool"]

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        return next((request.tools for request in self.requests if request.tools), ())

    @property
    def ending(self) -> str:
        """Why a probe did not get what it came for."""
        return f"{self.episode.status}: {(self.episode.error.strip() or ''.join(self.results[-1:]))[-250:]}"


@dataclass(frozen=True)
class Stage:
    name: str
    settings: Settings
    environment: Environment
    tasks: Sequence[str]
    offered: tuple[ToolSpec, ...] = ()  # What the harness really sent with the first task.

    def task(self, key: str = "") -> Task:
        return open_catalog(self.environment.suites, self.environment.tasks).load(key or self.tasks[0])

    def harness(self, key: str = "") -> Harness:
        catalog, tools = open_catalog(self.environment.suites, self.environment.tasks), self.environment.tools
        attempt = preview_attempt(catalog, key or self.tasks[0], tools)
        harness = harness_for(self.name, self.environment.harnesses, tools, attempt.task, attempt.user)
        return harness.for_task(attempt.task.prompt) if isinstance(harness, PerturbedHarness) else harness

    def tool(self, plain: str, key: str = "") -> ShownTool | None:
        """The tool that stands for one of ours. Of an agent's tools, only a shell is alike enough to be called."""
        harness = self.harness(key)
        if isinstance(harness, WhiteBoxHarness):
            return next((shown for shown in harness.blueprint.tools if plain_name(shown) == plain), None)
        if isinstance(harness, ExternalHarness):
            names = harness.definition.canonical
            for spec in self.offered:
                aliases = spec.parameters.get("properties") or names.parameters or ["command"]
                parameters = {alias: names.parameters.get(alias, alias) for alias in aliases}
                if names.tools.get(spec.name, spec.name) == plain == SHELL and "command" in parameters.values():
                    return ShownTool(spec, None, parameters)
        return None

    def with_a_shell(self) -> "Stage":
        """Where a script cannot drive the harness, the base harness lets it probe the sandbox and the graders."""
        if self.tool(SHELL):
            return self
        harnesses = dataclasses.replace(self.environment.harnesses, components="")
        tools = dataclasses.replace(self.environment.tools, builtin=SHELL)
        own = self.environment.rollout  # Its limits suit its own harness, whose prompt may be far shorter.
        limits = {key: max(getattr(own, key), getattr(RolloutSettings(), key)) for key in _LIMITS}
        rollout = dataclasses.replace(own, **limits)
        environment = dataclasses.replace(self.environment, harnesses=harnesses, tools=tools, rollout=rollout)
        return Stage(SETS["base"][0], self.settings, environment, self.tasks)

    def shell(self, command: Any, key: str = "") -> ToolCall:
        shown = self.tool(SHELL, key)
        assert shown, "Ask `with_a_shell` first."
        names, required = shown.canonical_parameters, shown.spec.parameters.get("required", [])
        others = {names[alias]: "probe" for alias in required if alias in names}  # Such as a description.
        return call_for(shown, others | {"command": command})

    def python(self, program: str, key: str = "") -> ToolCall:
        return self.shell(f"python3 -I -c {shlex.quote(program.strip())}", key)

    async def play(self, *calls: ToolCall, key: str = "", answer: str = CLAIM) -> Take:
        script = Script(list(calls), answer)
        spec = EpisodeSpec(key or self.tasks[0], self.name, 0, 0, 0, self.environment)
        with open_pool(self.settings, script) as pool:
            return Take(await pool.run(spec), script.requests)
