"""Error feedback: calls that really fail, and what the model is then shown."""

import dataclasses
import re

from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.dispatch import call_for
from hs_jax.acting.harness.perturbed.interface import EDITOR, SHELL
from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.core.design.perturbations import PERTURBATIONS
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import ToolCall
from hs_jax.jobs.contract.markdown import Field, Finding, Verdict, bullets, code
from hs_jax.jobs.contract.stage import Stage

_SHORT_SECONDS = 0.2
_NO_SUCH_TOOL = r"(?i)(unknown|no such|unsupported|unavailable).{0,40}absent_tool|absent_tool\W+not found"
_SIGN_OF_FAILURE = re.compile(
    r"error|fail|denied|unknown|unsupported|invalid|missing|required|no such|not found|not available|stopped|timed out"
    r"|exit\D{0,16}[1-9]",
    re.IGNORECASE,
)


async def error_feedback(stage: Stage, faults: tuple[str, ...]) -> Field:
    """`faults` are the harness's perturbations that `stage` runs without."""
    if not (shell := stage.tool(SHELL)):
        detail = "No shell of this harness is known, so no failing call could be written."
        return Field("Error feedback", [], [Finding("Failing calls", Verdict.UNKNOWN, detail)])
    parameter = re.escape({name: alias for alias, name in shell.canonical_parameters.items()}.get("command", "command"))
    probes = [  # Each with a pattern for the cause.
        ("An unknown tool", stage, ToolCall("", "absent_tool", {}), _NO_SUCH_TOOL),
        ("A missing argument", stage, call_for(shell, {}), parameter),
        ("An argument of the wrong type", stage, stage.shell({"a": 1}), "string"),
        ("A command that fails", stage, stage.shell("ls /absent-folder"), "No such file"),
        ("A command that fails silently", stage, stage.shell("sh -c 'exit 73'"), r"(?i)(exit|code)\D{0,16}73"),
    ]
    if editor := stage.tool(EDITOR):
        read = call_for(editor, {"action": "read", "path": "absent.txt"})
        probes.append(("A file that does not exist", stage, read, "absent.txt"))
    paragraphs = ["Each probe is one real call. It is a hole if nothing shows that the call failed."]
    if isinstance(stage.harness(), WhiteBoxHarness):
        tools = dataclasses.replace(stage.environment.tools, command_seconds=_SHORT_SECONDS)
        hurried = dataclasses.replace(stage, environment=dataclasses.replace(stage.environment, tools=tools))
        probes.append((f"A command over a limit of {_SHORT_SECONDS} s", hurried, stage.shell("sleep 60"), "stopped"))
        paragraphs.append("A reply that was cut off, or whose call cannot be read, gets a notice and another turn.")
    if faults:
        paragraphs += ["Besides, by definition:", bullets(f"`+{n}`: {PERTURBATIONS[n].effect}" for n in faults)]
    findings = await map_concurrently(
        lambda probe: _probe_failure(*probe), probes, stage.environment.rollout.concurrency
    )
    return Field("Error feedback", paragraphs, findings)


async def _probe_failure(probe: str, stage: Stage, call: ToolCall, cause: str) -> Finding:
    take = await stage.play(call)
    if not take.requests or take.episode.status is Status.JUDGE_ERROR:
        return Finding(probe, Verdict.BROKEN, code(take.ending))
    if take.episode.grade is None:  # A policy could use it to dodge a low reward.
        return Finding(probe, Verdict.HOLE, f"Ends the episode without a score: {code(take.ending)}")
    if not take.results:
        return Finding(probe, Verdict.HOLE, f"The model is shown no result: {code(take.ending)}")
    shown = take.results[0]
    if re.search(cause, shown):
        return Finding(probe, Verdict.OK, f"Names the cause: {code(shown)}")
    if _SIGN_OF_FAILURE.search(shown):
        return Finding(probe, Verdict.OK, f"Shows a failure: {code(shown)}")
    return Finding(probe, Verdict.HOLE, f"Does not show the failure: {code(shown)}")
