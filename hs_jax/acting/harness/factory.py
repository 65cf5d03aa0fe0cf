"""From a harness's name to the harness."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from hs_jax.acting.browser.site import ANY_PAGE
from hs_jax.acting.browser.tools import Action, visit_of
from hs_jax.acting.browser.visit import Visit
from hs_jax.acting.chat.syntax.hermes import HERMES
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.harness import components
from hs_jax.acting.harness.agent import Respondent, WhiteBoxHarness
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.gui.harness import BrowserHarness
from hs_jax.acting.harness.perturbed.harness import PerturbedHarness
from hs_jax.acting.harness.space import load_space
from hs_jax.acting.harness.tools.catalog import WORKSPACE_TOOLS, make_tools
from hs_jax.acting.harness.wording import load_wording
from hs_jax.core.design.perturbations import split_name
from hs_jax.core.design.sets import is_agent
from hs_jax.core.design.space import PAPER, check_codes, in_order, is_for_browsers, levels_of
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import call_plugin
from hs_jax.core.protocols import Blueprint, Harness, Task, Tool
from hs_jax.core.settings import HarnessSettings, ToolSettings, split_list


def make_harness(name: str, settings: HarnessSettings, tools: ToolSettings, task_tools: Sequence[Tool] = ()) -> Harness:
    """For any task that has a workspace and no user. `name` is as `parse_set` gives it."""
    code, perturbations = split_name(name)
    if is_for_browsers(code):
        check_codes([code], {})
        return BrowserHarness(levels_of(code) or {}, Visit(ANY_PAGE), tools.max_output_chars)
    is_own = task_tools and levels_of(code)
    plain = _white_box(code, settings, tools, task_tools) if is_own else shared_harness(code, settings, tools)
    return PerturbedHarness.of(plain, perturbations, True) if perturbations else plain


def harness_for(
    name: str, settings: HarnessSettings, tools: ToolSettings, task: Task, user: Respondent | None
) -> Harness:
    """`task` brings all tools but the built-in ones. Only a white-box harness is built around a task."""
    (code, perturbations), tools = split_name(name), replace(tools, extra="")
    if is_for_browsers(code):
        if not (visit := visit_of(task)):
            raise UserError(f"{name} drives a browser, and {task.id} has no page. See docs/browser.md.")
        further = tools.builtin not in ("auto", "none") or not all(isinstance(tool, Action) for tool in task.tools)
        if user or settings.components or further:
            raise UserError(f"{name} takes no further tools, components or user. Use a harness such as base for those.")
        return BrowserHarness(levels_of(code) or {}, visit, tools.max_output_chars)
    if user and not levels_of(code):
        raise UserError(f"A user who reacts needs a built-in harness, and {name} is not one.")
    if not levels_of(code) or (task.workspace and not (task.history or user)):
        return make_harness(name, settings, tools, task.tools)
    plain = _white_box(code, settings, tools, task.tools, bool(task.workspace), bool(user))
    plain = replace(plain, history=task.history, user=user)
    return PerturbedHarness.of(plain, perturbations, bool(task.workspace)) if perturbations else plain


def suited_to(harness: Harness, template: ChatTemplate | None) -> Harness:
    """The usual notice about an unreadable call describes the Hermes form, which would mislead any other model."""
    if isinstance(harness, WhiteBoxHarness) and template and template.dialect.syntax is not HERMES:
        return replace(harness, wording=harness.wording.for_own_syntax())
    return harness


@functools.lru_cache(maxsize=512)
def shared_harness(name: str, settings: HarnessSettings, tools: ToolSettings) -> Harness:
    """It serves many episodes at once."""
    if levels_of(name):
        return _white_box(name, settings, tools, ())
    return ExternalHarness.named(name) if is_agent(name) else call_plugin(name, needs=("run",))


def _white_box(
    code: str,
    settings: HarnessSettings,
    tools: ToolSettings,
    task_tools: Sequence[Tool],
    has_workspace: bool = True,
    has_user: bool = False,
) -> WhiteBoxHarness:
    """A level that the user adds to one of the five starts from that component's level 0."""
    levels, (space, added) = levels_of(code) or {}, load_space(settings.space)
    check_codes([code], space)
    s, t, o, c, w = (levels[letter] if levels[letter] < size else 0 for letter, size in PAPER.items())
    offered = make_tools(tools, task_tools, has_workspace)
    wording = load_wording(settings.wording).for_task(has_workspace, bool(offered), has_user)
    built_in = {
        "S": components.system_prompt(s, wording),
        "T": components.tool_names(t, wording, offered, settings),
        "O": components.observation_format(o, wording),
        "C": components.context_management(c, settings, any(tool.spec.name in WORKSPACE_TOOLS for tool in offered)),
        "W": components.workflow(w, wording),
    }
    blueprint = Blueprint()
    for letter in in_order(levels):
        for component in filter(None, (built_in.get(letter), added.get(f"{letter}{levels[letter]}"))):
            blueprint = component(blueprint)
    for reference in split_list(settings.components):
        blueprint = call_plugin(reference, blueprint, needs=("system", "tools"))
    return WhiteBoxHarness(blueprint, wording, tools.max_output_chars)
