"""Component `a`: how the model asks for an action. Each style turns a reply into calls of the plain tools."""

import ast
import dataclasses
import re
from collections.abc import Sequence

from hs_jax.core.errors import ToolError
from hs_jax.core.trajectory.messages import Message, ToolCall, ToolSpec

_QUOTED = "|".join(rf"{mark}(?:[^{mark}\\\n]|\\.)*+{mark}" for mark in "\"'")


class OneToolEach:
    def __init__(self, actions: Sequence[ToolSpec]) -> None:
        self.actions = actions

    def tools(self) -> tuple[ToolSpec, ...]:
        return tuple(self.actions)

    def explanation(self) -> str:
        return "Act with the tools. When you are done, reply without a call."

    def calls(self, reply: Message) -> Sequence[ToolCall]:
        """As they are written. One without an id is answered by the user, and not by a tool."""
        return reply.tool_calls

    def resolve(self, call: ToolCall) -> ToolCall:
        return call

    def remark(self, reply: Message) -> str:
        """It follows the answer to a call."""
        return ""


class OneComputer(OneToolEach):
    """As in Qwen's and Anthropic's computer use."""

    def tools(self) -> tuple[ToolSpec, ...]:
        properties = {"action": {"type": "string", "enum": [action.name for action in self.actions]}}
        properties |= {name: one for action in self.actions for name, one in action.parameters["properties"].items()}
        description = "\n".join(["Use the mouse or the keyboard. The actions, with what they take:", *self._listed()])
        return (
            ToolSpec("computer", description, {"type": "object", "properties": properties, "required": ["action"]}),
        )

    def resolve(self, call: ToolCall) -> ToolCall:
        names, arguments = [action.name for action in self.actions], dict(call.named_arguments)
        if call.name != "computer":
            raise ToolError(f"unknown tool {call.name}. The only tool is computer.")
        if (action := arguments.pop("action", None)) not in names:
            raise ToolError(f"action must be one of {', '.join(names)}.")
        return dataclasses.replace(call, name=action, arguments=arguments)

    def _listed(self) -> list[str]:
        return [f"{one.name}({', '.join(one.parameters['properties'])}): {one.description}" for one in self.actions]


class Commands(OneComputer):
    """A line of Python in the reply, as in BrowserGym. It is parsed and never run. A model needs no tool calls."""

    def tools(self) -> tuple[ToolSpec, ...]:
        return ()

    def explanation(self) -> str:
        lead = "End each reply with one command, with any text in quotes. When you are done, reply without one."
        return "\n".join([lead, *self._listed()])

    def calls(self, reply: Message) -> Sequence[ToolCall]:
        """The last command. Prose such as "the key(s)" counts only if there is no other."""
        found = self._commands(reply)
        return ([call for call in found if self._is_readable(call)] or found)[-1:]

    def remark(self, reply: Message) -> str:
        return " Only the last command was run." * (sum(map(self._is_readable, self._commands(reply))) > 1)

    def _commands(self, reply: Message) -> list[ToolCall]:
        names = "|".join(action.name for action in self.actions)
        found = re.findall(rf"\b({names})(\((?:{_QUOTED}|[^)\n])*+\)?)", reply.content)
        return [ToolCall("", name, arguments) for name, arguments in found]

    def _is_readable(self, call: ToolCall) -> bool:
        try:
            return bool(self.resolve(call))
        except ToolError:
            return False

    def resolve(self, call: ToolCall) -> ToolCall:
        names = next(action.parameters["properties"] for action in self.actions if action.name == call.name)
        try:
            match ast.parse(f"f{call.arguments}", mode="eval").body:
                case ast.Call(ast.Name(), given, named) if len(given) <= len(names):
                    nodes = dict(zip(names, given, strict=False)) | {str(one.arg): one.value for one in named}
                    return dataclasses.replace(call, arguments={name: _constant(x) for name, x in nodes.items()})
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            pass
        raise ToolError(f"write {call.name}({', '.join(names)}), with numbers, and with text in quotes.")


def _constant(node: ast.expr) -> str | float:
    """One that an episode can be stored with."""
    value = ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else None
    if isinstance(value, str):
        return value.encode().decode()
    if not (isinstance(value, int | float) and abs(value) < 1e9):
        raise ValueError(value)
    return value


STYLES = (OneToolEach, OneComputer, Commands)
