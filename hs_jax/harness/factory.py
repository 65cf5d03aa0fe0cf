"""From a harness's name to the harness."""

import functools
from collections.abc import Sequence

from hs_jax.design.perturbations import split_name
from hs_jax.design.sets import is_agent
from hs_jax.design.space import Levels, levels_of
from hs_jax.harness import components
from hs_jax.harness.agent import WhiteBoxHarness
from hs_jax.harness.external.agent import ExternalHarness
from hs_jax.harness.perturbed.harness import PerturbedHarness
from hs_jax.harness.tools.catalog import make_tools
from hs_jax.harness.wording import load_wording
from hs_jax.plugins import call_plugin
from hs_jax.protocols import Blueprint, Harness, Tool
from hs_jax.settings import HarnessSettings, ToolSettings, split_list


def make_harness(name: str, settings: HarnessSettings, tools: ToolSettings, task_tools: Sequence[Tool] = ()) -> Harness:
    """`name` is as `parse_set` gives it. Only a white-box harness is built around a task's tools."""
    code, perturbations = split_name(name)
    levels = levels_of(code)
    plain = _white_box(levels, settings, tools, task_tools) if task_tools and levels else _shared(code, settings, tools)
    return PerturbedHarness.of(plain, perturbations) if perturbations else plain


@functools.lru_cache(maxsize=512)
def _shared(name: str, settings: HarnessSettings, tools: ToolSettings) -> Harness:
    """It serves many episodes at once."""
    if levels := levels_of(name):
        return _white_box(levels, settings, tools, ())
    return ExternalHarness.named(name) if is_agent(name) else call_plugin(name, needs=("run",))


def _white_box(levels: Levels, settings: HarnessSettings, tools: ToolSettings, task_tools: Sequence[Tool]) -> Harness:
    s, t, o, c, w = levels
    wording = load_wording(settings.wording)
    blueprint = Blueprint()
    for component in (
        components.system_prompt(s, wording),
        components.tool_names(t, wording, make_tools(tools, task_tools), settings),
        components.observation_format(o, wording),
        components.context_management(c, settings),
        components.workflow(w, wording),
    ):
        blueprint = component(blueprint)
    for reference in split_list(settings.components):
        blueprint = call_plugin(reference, blueprint, needs=("system", "tools"))
    return WhiteBoxHarness(blueprint, wording, tools.max_output_chars)
