"""Everything that a harness can put before the model, or how an agent is started, without running either."""

import json
import shlex
from collections.abc import Sequence
from random import Random

from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.gui.harness import BrowserHarness
from hs_jax.acting.harness.perturbed.harness import PerturbedHarness
from hs_jax.core.protocols import ToolResult
from hs_jax.core.trajectory.messages import ToolSpec


def preview(harness: WhiteBoxHarness | ExternalHarness | BrowserHarness) -> dict[str, str]:
    """Titled sections. Rendering them also finds a mistake in a user's wording before any episode does."""
    if isinstance(harness, BrowserHarness):
        return {"System prompt": harness.system_prompt(), "Tools": _listed(harness.style.tools()) or "None."}
    if isinstance(harness, PerturbedHarness):
        return _white_box(harness.for_task("")) | harness.examples()
    return _white_box(harness) if isinstance(harness, WhiteBoxHarness) else _agent(harness)


def _listed(tools: Sequence[ToolSpec]) -> str:
    return "\n\n".join(json.dumps(vars(spec), ensure_ascii=False) for spec in tools)


def _agent(harness: ExternalHarness) -> dict[str, str]:
    launch = harness.example()
    sections = {
        "Packages": "\n".join(harness.definition.install.names),
        "Command": shlex.join(launch.command),
        "Standard input": launch.stdin,
        "Environment": "\n".join(f"{name}={value}" for name, value in launch.environment.items()),
    }
    return {title: text.strip() for title, text in (sections | launch.files).items() if text}


def _white_box(harness: WhiteBoxHarness) -> dict[str, str]:
    blueprint, say = harness.blueprint, harness.wording.say
    context = harness.opening("")
    example = ToolResult("notes.txt\nsales.csv")
    tool = next((shown.spec.name for shown in blueprint.tools if shown.tool), "tool")
    sections = {
        "System prompt": context.messages[0].content,
        "Tools": _listed(context.tools),
        "A tool's result": blueprint.observe(tool, example, Random(0)),
        "After a reply that was cut off": say("cut_off", turn=1),
        "After a call that could not be read": say("unparsed_call", turn=1),
    }
    if blueprint.plans_first and not harness.user:
        sections["After a first reply without a call"] = say("carry_out_plan", turn=1)
    if every := blueprint.check_every:
        sections[f"Every {every} turns"] = say("progress_check", turn=every)
    if policy := blueprint.compaction:
        when = f"At {policy.keep_turns + policy.after_turns} turns, or {policy.at_fullness:.0%} of the context"
        sections[when] = say("summary_request")
        sections[f"Then, before the last {policy.keep_turns} turns"] = say(
            "summary_note", summary="(the model's summary)", file=policy.summary_file
        )
    return sections
