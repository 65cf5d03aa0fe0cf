"""The five components. Each sets its own part of a blueprint, and none reads another's."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from hs_jax.acting.harness.naming import show_tools
from hs_jax.acting.harness.wording import Wording
from hs_jax.core.design.space import PROGRESS_CHECK_EVERY
from hs_jax.core.protocols import Compaction, Component, Tool, ToolResult
from hs_jax.core.settings import HarnessSettings

SUMMARY_FILE = "/tmp/context/summary.md"  # Readable by the agent, and outside the graded files.


def system_prompt(level: int, wording: Wording) -> Component:
    """S: the same rules told plainly, inside a made-up product, or as a story."""
    return lambda blueprint: replace(blueprint, system=(wording.say(f"system_{level}"), *blueprint.system))


def tool_names(level: int, wording: Wording, tools: Sequence[Tool], settings: HarnessSettings) -> Component:
    """T: plain names; aliases with distractors; opaque identifiers with distractors."""
    shown = show_tools(tools, level, wording.tools, settings.rename_parameters)
    return lambda blueprint: replace(blueprint, tools=shown)


def observation_format(level: int, wording: Wording) -> Component:
    """O: raw output; wrapped in cluster metadata; wrapped in XML-style metadata."""
    observe = functools.partial(_wrap, wording, f"observation_{level}")
    return lambda blueprint: replace(blueprint, observe=observe) if level else blueprint


def context_management(level: int, settings: HarnessSettings, can_read_files: bool) -> Component:
    """C: the whole history; a summary and the last 5 turns; a summary in a file and the last 3."""
    compaction = [
        None,
        Compaction(5, settings.compact_after_c1, settings.compact_at),
        Compaction(3, settings.compact_after_c2, settings.compact_at, SUMMARY_FILE if can_read_files else None),
    ][level]
    return lambda blueprint: replace(blueprint, compaction=compaction)


def workflow(level: int, wording: Wording) -> Component:
    """W: free; plan first; plan first and check progress every 3 steps."""
    check_every = PROGRESS_CHECK_EVERY if level == 2 else None
    rules = (wording.say("workflow", check_every=check_every),) if level else ()
    return lambda blueprint: replace(
        blueprint, system=(*blueprint.system, *rules), plans_first=level > 0, check_every=check_every
    )


def _wrap(wording: Wording, template: str, tool: str, result: ToolResult, random: Random) -> str:
    """Everything but the tool's name, text and exit code is simulated, so episodes replay exactly."""
    return wording.say(
        template,
        tool=tool,
        text=result.text,
        exit_code=result.exit_code,
        cluster=random.choice(["east-1", "west-2", "north-3"]),
        namespace=random.choice(["agents", "batch-jobs", "tool-runtime"]),
        pod=f"runner-{random.getrandbits(20):05x}",
        node=f"node-{random.randrange(64):02d}",
        request=f"{random.getrandbits(24):06x}",
        pid=random.randrange(100, 32_000),
        duration_ms=random.randrange(3, 900),
    )
