"""The fields that describe a harness and judge nothing: tool surface, state model and transfer test."""

import re
from collections.abc import Iterator
from typing import Any

from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.perturbed.interface import SHELL, plain_name
from hs_jax.core.design.perturbations import PERTURBATIONS, TRANSFER
from hs_jax.core.settings import RolloutSettings
from hs_jax.jobs.contract.markdown import Field, bullets, code, table
from hs_jax.jobs.contract.stage import Stage

_SET_STATE = "export HS_JAX_PROBE=kept; mkdir probe-folder; cd probe-folder"
_GET_STATE = (
    'echo "variable=$HS_JAX_PROBE folder=$PWD ."; test -d probe-folder -o -d ../probe-folder && echo files=kept'
)


def tool_surface(stage: Stage) -> Field:
    harness, plain = stage.harness(), dict[str, str]()
    if isinstance(harness, WhiteBoxHarness):
        names = {shown.spec.name: plain_name(shown) for shown in harness.blueprint.tools}
        plain = {name: code(ours) if ours else "a distractor" for name, ours in names.items()}
        validation = "Arguments are checked against the schema before a tool runs, and unknown ones are refused."
    else:
        if isinstance(harness, ExternalHarness):
            plain = {name: code(ours) for name, ours in harness.definition.canonical.tools.items()}
        validation = "The harness checks arguments itself. Its rules are not known beyond the probes of error feedback."
    if not stage.offered:
        return Field("Tool surface", ["Its requests declared no tools. How it acts on a reply is not known."])
    rows = [
        (code(spec.name), plain.get(spec.name, "-"), code(_signature(spec.parameters)), code(spec.description, 120))
        for spec in stage.offered
    ]
    source = f"As sent to the model for {code(stage.tasks[0])}; `?` marks what is optional. {validation}"
    return Field("Tool surface", [source, table(("Tool", "Canonical", "Parameters", "Description"), rows)])


async def state_model(stage: Stage, rollout: RolloutSettings) -> Field:
    harness = stage.harness()
    if isinstance(harness, WhiteBoxHarness):
        facts = list(_white_box_state(harness))
    else:
        facts = ["The harness keeps the history itself. When it drops or summarises turns is not known."]
    if isinstance(harness, ExternalHarness):
        roles = " and ".join(harness.definition.role_patterns) or "no"
        facts.append(f"Its definition tells {roles} calls apart from the main conversation.")
    facts.append("A task's grader files are kept out of the sandbox until the episode is over.")
    facts.append(
        f"Limits: {rollout.max_turns} turns, {rollout.max_seconds:g} s, {rollout.max_new_tokens} tokens a reply."
    )
    return Field("State model", [bullets([*facts, await _shell_state(stage)])])


def transfer_test(name: str, stage: Stage) -> Field:
    if not isinstance(stage.harness(), WhiteBoxHarness):
        text = (
            "This harness runs its own tools, so it cannot be perturbed. To see what survives a change of harness, "
            f"evaluate under {code(f'{name},base+{TRANSFER}', 1000)}. No model was run for this contract."
        )
        return Field("Transfer test", [text])
    command = code(f"hs-jax eval --harnesses={name}+{TRANSFER} --model=MODEL --tasks=TASKS --workdir=DIR")
    rows = [(f"`+{word}`", kind, effect) for word, (kind, effect) in PERTURBATIONS.items()]
    text = f"No model was run for this contract. {command} scores one under this harness, and under each of these:"
    return Field("Transfer test", [text, table(("Perturbation", "Changes", "Effect"), rows)])


def _white_box_state(harness: WhiteBoxHarness) -> Iterator[str]:
    blueprint = harness.blueprint
    if policy := blueprint.compaction:
        where = f"is saved as {code(policy.summary_file)}" if policy.summary_file else "stays in view"
        yield (
            f"At {policy.keep_turns + policy.after_turns} turns, or {policy.at_fullness:.0%} of the context, the model "
            f"summarises all but the last {policy.keep_turns}. The summary {where}. The opening messages are kept."
        )
    else:
        yield "The model sees the whole history. A full context ends the episode."
    yield f"A result over {harness.max_output_chars} characters loses its middle."
    if blueprint.plans_first:
        check = f", and to check its progress every {blueprint.check_every} turns" if blueprint.check_every else ""
        yield f"The model is asked to plan first{check}."


async def _shell_state(stage: Stage) -> str:
    if stage.tool(SHELL):
        take = await stage.play(stage.shell(_SET_STATE), stage.shell(_GET_STATE))
        if seen := re.search(r"variable=(\w*) folder=(/.*) \.", shown := "".join(take.results[1:])):
            kept = {"files": "files=kept" in shown.replace(_GET_STATE, ""), "shell variables": bool(seen[1])}
            kept["the working directory"] = seen[2].endswith("/probe-folder")
            parts = ", ".join(f"{what} {'kept' if is_kept else 'reset'}" for what, is_kept in kept.items())
            return f"Probed from one shell call to the next: {parts}."
    return "What is kept from one call to the next is not known."


def _signature(schema: dict[str, Any]) -> str:
    def kind(part: Any) -> str:
        part = part if isinstance(part, dict) else {}
        if "properties" in part:
            return f"{{{_signature(part)}}}"
        return "/".join(map(str, part.get("enum", []))) or str(part.get("type", "any"))

    required = schema.get("required") or []
    parts = (schema.get("properties") or {}).items()
    return ", ".join(f"{name}{'' if name in required else '?'}: {kind(part)}" for name, part in parts)
