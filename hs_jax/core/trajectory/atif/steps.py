"""From ATIF's steps to a tree of calls.

Invariant: a step becomes a call only if a model wrote it there. Copied and scripted steps are context, so no reply is
trained twice. A reference is followed only within the folder of the file that holds it, and each file is read once.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hs_jax.core.errors import UserError, validated
from hs_jax.core.files.text import read_json
from hs_jax.core.trajectory.atif.schema import OURS, Part, Reference, Step, StepMarks, ToolUse, Trajectory
from hs_jax.core.trajectory.images import Image
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec, message_of, without_images
from hs_jax.core.trajectory.tree import Call, CallRole, conversation, tools_of

_SHELLS = {"bash", "bash_command", "execute_bash", "exec_command", "run_shell_command", "shell", "terminal"}


@dataclass
class _Thread:
    """One agent's context."""

    role: CallRole
    tools: tuple[ToolSpec, ...]
    parent: int | None = None
    pending: list[Message] = field(default_factory=list)  # Since the reply of `parent`.
    opening: list[Message] = field(default_factory=list)  # The first request.


class Reader:
    """For one episode."""

    def __init__(self) -> None:
        self.transcript: list[Message] = []
        self.files: set[Path] = set()
        self.notes: set[str] = set()  # What could not be taken as it was written.
        self.digest = hashlib.sha256()
        self._calls: list[Call] = []
        self._marks: list[StepMarks] = []
        self._is_ours, self._folder = False, Path()

    def read(self, file: Path, role: CallRole = "main") -> Trajectory:
        """Takes in a file with all that it refers to, and returns its own document."""
        first = document = self._open(file)
        self._is_ours |= OURS in first.extra
        thread = _Thread(role, ())
        while True:
            self._take(document, thread, file.parent)
            name = document.continued_trajectory_ref
            if not (name and (following := self._referred(file.parent, name))):
                return first
            file, document = following, self._open(following)
            if any(step.is_copied_context or step.source == "system" for step in document.steps[:1]):
                thread = _Thread(role, thread.tools)  # It gives its whole context.

    def calls(self) -> tuple[Call, ...]:
        """An export's marks restore its tree, in which branches share their start. An edit may have spoilt them."""
        order = sorted(range(len(self._calls)), key=lambda at: self._marks[at].call or 0)
        if [self._marks[at].call for at in order] != list(range(len(order))):
            return tuple(self._calls)
        tree: list[Call] = []
        for at in order:
            parent, follows = self._marks[at].parent, self._marks[at].follows
            if not all(index is None or 0 <= index < len(tree) for index in (parent, follows)):
                return tuple(self._calls)
            shared, request = conversation(tree, parent), conversation(self._calls, at)[:-1]
            if request[: len(shared)] != shared:
                return tuple(self._calls)
            tools, added = tools_of(self._calls, at) if parent is None else (), tuple(request[len(shared) :])
            call = dataclasses.replace(self._calls[at], parent=parent, follows=follows, messages=added, tools=tools)
            tree.append(call)
        return tuple(tree)

    def _open(self, file: Path) -> Trajectory:
        self.files.add(file.resolve())
        self.digest.update(ascii(raw := read_json(file)).encode())
        document = validated(Trajectory.model_validate, raw, f"{file} is no valid ATIF trajectory.")
        if document.is_newer:
            self.notes.add(f"What {document.schema_version} adds to the format is not read")
        return document

    def _referred(self, folder: Path, name: str) -> Path | None:
        if not (file := file_within(folder, name)):
            self.notes.add("A trajectory that is referred to is left out, as it is no file in the same folder")
        return file if file and file.resolve() not in self.files else None

    def _take(self, document: Trajectory, main: _Thread, folder: Path) -> None:
        main.tools = tuple(tool.spec() for tool in document.agent.tool_definitions) or main.tools
        side, roles = dict[str, _Thread](), dict[str, CallRole]()
        embedded = {one.trajectory_id for one in document.subagent_trajectories}
        for step, following in zip(document.steps, [*document.steps[1:], None], strict=False):
            thread = main
            if step.extra.is_sidechain:
                thread = side.setdefault(str(step.extra.agent_id), _Thread("subagent", ()))
            role: CallRole = "summary" if step.extra.context_management else "subagent"
            self._folder = folder
            self._add(step, thread, following)
            for reference in _references(step):
                if reference.trajectory_id in embedded:
                    roles[reference.trajectory_id] = role
                elif file := self._referred(folder, reference.trajectory_path):
                    self.read(file, role)
        for one in document.subagent_trajectories:
            self._take(one, _Thread(roles.get(one.trajectory_id, "subagent"), ()), folder)

    def _add(self, step: Step, thread: _Thread, following: Step | None) -> None:
        marks, change = step.extra.hs_jax, step.extra.context_management
        said: list[Message] = []
        if change and change.boundary == "replace":
            thread.parent, thread.pending = None, []
            thread.tools = thread.tools if marks.tools is None else tuple(tool.spec() for tool in marks.tools)
            if following and not (marks.unsent or following.is_copied_context):
                self.notes.add("The context after a compaction is not recorded, so the first request stands in for it")
                thread.pending += thread.opening
        elif step.source == "agent":
            said.append(reply := self._reply(step))
            self._add_reply(step, reply, thread)
        elif not marks.unsent:
            said.append(self._message(step.source, step.message))
            thread.pending += said
        results = list(self._results(step))
        thread.pending += results
        if thread.role == "main" and not step.is_copied_context:
            self.transcript += [*said, *results]

    def _add_reply(self, step: Step, message: Message, thread: _Thread) -> None:
        marks, is_root = step.extra.hs_jax, thread.parent is None
        is_unasked = is_root and not thread.pending
        is_empty = not (message.content or message.reasoning or message.tool_calls)
        is_new = not step.is_copied_context and step.llm_call_count > 0
        if is_new and marks.call is None and (is_unasked or is_empty):
            self.notes.add("A reply that is empty, or that nothing asks for, is context only")
            is_new = False
        if not is_new:
            thread.pending.append(message)
            return
        if step.llm_call_count > 1:
            self.notes.add("A step that joins several model calls counts as one reply")
        counts = step.metrics.prompt_tokens, step.metrics.completion_tokens
        reply = Reply(message, marks.truncated, marks.unparsed_calls, *counts, in_thought=marks.in_thought)
        role, tools = marks.role or thread.role, thread.tools if is_root else ()
        self._calls.append(
            Call(thread.parent, role, tuple(thread.pending), reply, tools, follows=thread.parent, dead=marks.dead)
        )
        self._marks.append(marks)
        thread.opening = thread.opening or thread.pending
        thread.parent, thread.pending = len(self._calls) - 1, []

    def _reply(self, step: Step) -> Message:
        text, thought = without_images(self._message("assistant", step.message)).content, step.reasoning_content
        is_echo = thought == text and not self._is_ours  # Harbor gives mini-swe-agent's text as its reasoning too.
        return Message("assistant", text, "" if is_echo else thought, tuple(map(self._tool_call, step.tool_calls)))

    def _tool_call(self, use: ToolUse) -> ToolCall:
        marks = use.extra.hs_jax
        arguments = marks.arguments if "arguments" in marks.model_fields_set else use.arguments
        is_shell = not self._is_ours and use.function_name.lower() in _SHELLS
        canonical = "execute_bash" if is_shell else marks.canonical_name
        return ToolCall(use.tool_call_id, use.function_name, arguments, canonical, marks.canonical_arguments)

    def _results(self, step: Step) -> Iterator[Message]:
        """One without a call's id answers the next call that has no other. With none left, it is the user's."""
        results = step.observation.results
        answered = {result.source_call_id for result in results}
        waiting = (use.tool_call_id for use in step.tool_calls if use.tool_call_id not in answered)
        for result in results:
            named = result.extra.hs_jax.get("tool_call_id", result.source_call_id)
            if named is None and result.content is None:
                continue
            named = next(waiting, None) if named is None else named
            message = self._message("user", result.content or ())
            yield message if named is None else dataclasses.replace(message, role="tool", tool_call_id=named)

    def _message(self, role: Any, parts: Sequence[Part]) -> Message:
        return message_of(role, map(self._part, parts), "\n\n" if self._is_ours else "\n")

    def _part(self, part: Part) -> str | Image:
        if part.type == "text":
            return part.text
        if part.type == "image" and (file := file_within(self._folder, part.source.path)):
            with contextlib.suppress(UserError):
                return Image.of(file)
        self.notes.add("Audio, and an image that is no file in the trajectory's folder, is replaced by a remark")
        return f"[{part.type} omitted]"


def file_within(folder: Path, name: str) -> Path | None:
    """Unless it leads out of `folder`, by a link or otherwise, or is no plain file."""
    path = folder / name
    return path if os.path.isfile(path) and path.resolve().is_relative_to(folder.resolve()) else None  # noqa: PTH113


def _references(step: Step) -> list[Reference]:
    return [reference for result in step.observation.results for reference in result.subagent_trajectory_ref]
