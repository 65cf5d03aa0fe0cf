"""A white-box harness under perturbations. Each episode runs the usual loop on a blueprint of its own.

Names and schemas are drawn from the task's prompt, so the rollouts of a group share one prefix and are compared on one
interface. What happens to calls is drawn from the episode's seed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.perturbed import environment, failures, interface
from hs_jax.acting.harness.perturbed.scene import Disturbed, Fault, Scene
from hs_jax.core.design.perturbations import PERTURBATIONS
from hs_jax.core.errors import UserError
from hs_jax.core.protocols import Blueprint, Harness, Session, ShownTool, ToolResult
from hs_jax.core.seeds import derive_seed
from hs_jax.core.trajectory.episode import Status

_INTERFACES = {"shell-only": interface.shell_only, "renamed": interface.renamed, "schemas": interface.schemas}
# In the order in which a call meets them, so that no strike is spent on a call that another then keeps from running.
FAULTS: dict[str, Callable[[Scene], Fault]] = {
    "moved": environment.Moved,
    "permissions": failures.Permissions,
    "timeouts": failures.Timeouts,
    "partial": failures.Partial,
    "stale": environment.Stale,
}
_EXAMPLES = {
    "renamed": "Each task has its own names. Those above are an example.",
    "schemas": "Each task has its own schemas. Those above are an example.",
    "timeouts": f"Error: {failures.TIMED_OUT}\nError: {failures.NOT_STARTED}",
    "permissions": f"Error: {failures.DENIED}\nError: {failures.DENIED_FOR_NOW}",
    "partial": "notes.t\n" + failures.BROKEN_OFF.format(path="/tmp/results/5c01be.txt"),
    "vague": "\n".join(failures.VAGUE),
    "stale": environment.WAS_STALE.format(path="notes.txt"),
    "moved": environment.HAS_MOVED.format(old="/root/workspace", new="/root/project-9d4f"),
}


@dataclass(frozen=True)
class PerturbedHarness(WhiteBoxHarness):
    """`blueprint` is the unperturbed one."""

    perturbations: tuple[str, ...]

    @classmethod
    def of(cls, plain: Harness, perturbations: tuple[str, ...], has_workspace: bool) -> "PerturbedHarness":
        if not isinstance(plain, WhiteBoxHarness):
            raise UserError("Only a white-box harness can be perturbed.")
        if not has_workspace and (of_files := [name for name in perturbations if name in ("stale", "moved")]):
            raise UserError(f"+{of_files[0]} changes the workspace, and the task has none. Name other perturbations.")
        return cls(**vars(plain), perturbations=perturbations)

    def for_task(self, prompt: str) -> WhiteBoxHarness:
        """With the tools that this task is shown, and nothing else perturbed."""
        tools = self.blueprint.tools
        for name, change in _INTERFACES.items():
            if name in self.perturbations:
                tools = change(tools, Random(derive_seed(name, prompt)))
        blueprint = replace(self.blueprint, tools=tools)
        return WhiteBoxHarness(blueprint, self.wording, self.max_output_chars, history=self.history, user=self.user)

    def examples(self) -> dict[str, str]:
        """What each perturbation does, and what it may say to the model."""
        return {
            f"+{name}": f"{PERTURBATIONS[name].effect}\n{_EXAMPLES.get(name, '')}".strip()
            for name in self.perturbations
        }

    async def run(self, session: Session) -> Status:
        # A follow-up keeps the names of the task's first prompt.
        asked = [message.content for message in session.transcript if message.role == "user"]
        prompt = [*asked[sum(message.role == "user" for message in self.history) :], session.prompt][0]
        harness, sandbox = self.for_task(prompt), session.sandbox
        tools = frozenset(map(interface.plain_name, harness.blueprint.tools))
        scene = Scene(sandbox, session.seed, tools, sandbox.workspace, untouched=not session.chat.calls)
        try:
            return await replace(harness, blueprint=self._disturbed(harness.blueprint, scene)).run(session)
        finally:
            await scene.restore()

    def _disturbed(self, blueprint: Blueprint, scene: Scene) -> Blueprint:
        faults = [make(scene) for name, make in FAULTS.items() if name in self.perturbations]

        def behind_faults(shown: ShownTool) -> ShownTool:
            tool = shown.tool
            for fault in reversed(faults):
                tool = tool and Disturbed(tool.spec, tool, fault)
            return replace(shown, tool=tool)

        def observe(name: str, result: ToolResult, random: Random) -> str:
            if "vague" in self.perturbations:
                result = failures.vague(result, random)
            text = "\n".join([blueprint.observe(name, result, random), *scene.notices])
            scene.notices.clear()
            return text

        return replace(blueprint, tools=tuple(map(behind_faults, blueprint.tools)), observe=observe)
