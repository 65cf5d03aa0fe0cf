"""Workdirs made without running anything, through the writers that real runs use."""

import json

from hs_jax.core.trajectory.episode import Episode, Grade, Status
from hs_jax.core.trajectory.messages import Message, Reply, ToolCall, ToolSpec
from hs_jax.core.trajectory.tree import Call
from hs_jax.workdir.layout import RunRecord
from hs_jax.workdir.results import ResultLog
from hs_jax.workdir.writer import Workdir
from tests.support.scripted import settings_with

SHELL = ToolSpec("execute_bash", "Run bash.", {"type": "object", "properties": {"command": {"type": "string"}}})


def episode(task, harness, reward, run=0, step=0, outputs=("notes.txt",), answer="Done."):
    """A shell call for each of `outputs`, then the answer."""
    messages, calls, news = [], [], (Message("system", "Work."), Message("user", f"Solve {task}."))
    for turn, output in enumerate([*outputs, None]):
        call = ToolCall(f"c{turn}", SHELL.name, {"command": "ls"}, SHELL.name, {"command": "ls"})
        reply = Message("assistant", answer) if output is None else Message("assistant", "", tool_calls=(call,))
        calls.append(Call(turn - 1 if turn else None, "main", news, Reply(reply), () if turn else (SHELL,)))
        messages += [*news, reply]
        news = (Message("tool", output, tool_call_id=call.id),)
    status, grade = (Status.ENGINE_ERROR, None) if reward is None else (Status.COMPLETED, Grade(reward))
    return Episode(
        task=task,
        harness=harness,
        step=step,
        rollout=run,
        seed=0,
        status=status,
        grade=grade,
        messages=tuple(messages),
        calls=tuple(calls),
    )


def write_config(folder, command, overrides=None, trained_under=()):
    settings = settings_with({"model.path": "nano"} | (overrides or {}))
    Workdir(folder).write_record(RunRecord.of(command, settings, {}, trained_under))
    return folder


def write_results(folder, episodes):
    log = ResultLog(folder, ())
    for one in episodes:
        log.add(one)
    write_rows(folder / "summary.json", {})
    return folder


def write_evaluation(folder, episodes, trained_under=()):
    return write_results(write_config(folder, "eval", trained_under=trained_under), episodes)


def write_rows(path, *rows):
    path.write_text("".join(json.dumps({"format_version": 1} | row) + "\n" for row in rows))
