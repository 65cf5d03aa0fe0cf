"""The browser's actions as tools, and how a task carries them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hs_jax.acting.browser.naming import Naming, Numbers
from hs_jax.acting.browser.visit import DIRECTIONS, Visit
from hs_jax.core.errors import ToolError
from hs_jax.core.protocols import Sandbox, Task, Tool, ToolResult
from hs_jax.core.trajectory.messages import ToolSpec

ENDED = "The task has ended."
_DIRECTION = {"type": "string", "enum": list(DIRECTIONS)}
_SECONDS = {"type": "number", "exclusiveMinimum": 0, "maximum": 60}


@dataclass
class Action:
    """Its result leaves out the page, since harnesses differ in how they show that."""

    spec: ToolSpec
    naming: Naming

    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        target = {name: value for name, value in arguments.items() if name in self.naming.parameters}
        if target and len(target) < len(self.naming.parameters):
            raise ToolError(f"a target needs {' and '.join(self.naming.parameters)}.")
        rest = {name: value for name, value in arguments.items() if name not in target}
        point = {"point": await self.naming.point(target)} if target else {}
        await getattr(self.naming.visit, self.spec.name)(**rest, **point)
        return ToolResult(self.naming.visit.take_dialogs())


def actions(naming: Naming) -> list[Action]:
    target = naming.parameters
    specs = [
        _spec("click", "Click on a target.", target),
        _spec("type", "Type text into the field that has the focus.", {"text": {"type": "string", "maxLength": 1000}}),
        _spec("key", "Press a key, such as Enter or Control+a.", {"keys": {"type": "string", "minLength": 1}}),
        _spec(
            "scroll",
            "Scroll up, down, left or right, over a target if one is given.",
            {"direction": _DIRECTION},
            target,
        ),
        _spec("wait", "Let some seconds pass.", {}, {"seconds": _SECONDS}),
    ]
    return [Action(spec, naming) for spec in specs]


class _WithTree(Action):
    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        dialogs = (await super().__call__(arguments, sandbox)).text
        return ToolResult(f"{dialogs}\n{ENDED if self.naming.visit.has_ended else await self.naming.tree()}".lstrip())


class _Screenshot(Action):
    async def __call__(self, arguments: Mapping[str, Any], sandbox: Sandbox) -> ToolResult:
        return ToolResult("The window:", images=(await self.naming.screenshot(),))


def task_tools(visit: Visit) -> tuple[Tool, ...]:
    """For any harness that knows nothing of browsers, an agent's CLI too."""
    naming = Numbers(visit)
    screenshot = _Screenshot(_spec("screenshot", "Look at the window.", {}), naming)
    return *(_WithTree(action.spec, naming) for action in actions(naming)), screenshot


def visit_of(task: Task) -> Visit | None:
    return next((tool.naming.visit for tool in task.tools if isinstance(tool, Action)), None)


async def with_open_page(task: Task) -> Task:
    """If the task has a page, its browser starts, and its prompt becomes the one that goes with `task_tools`."""
    if not (visit := visit_of(task)):
        return task
    await visit.begin()
    tree = await (naming := Numbers(visit)).tree()
    return replace(task, prompt=f"{visit.instruction}\n\nUse the browser. {naming.explanation()} It shows:\n{tree}")


def _spec(name: str, text: str, required: Mapping[str, Any], optional: Mapping[str, Any] | None = None) -> ToolSpec:
    properties = {**required, **(optional or {})}
    return ToolSpec(name, text, {"type": "object", "properties": properties, "required": list(required)})
