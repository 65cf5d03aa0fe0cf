"""Runs the probes for one harness, and puts the six fields together."""

import asyncio
import dataclasses
import os
from dataclasses import dataclass

from hs_jax.acting.harness.perturbed.harness import FAULTS
from hs_jax.acting.rollout.failures import describe_failure
from hs_jax.core.config import changed
from hs_jax.core.design.perturbations import perturbed, split_name
from hs_jax.core.design.sets import is_agent, parse_set
from hs_jax.core.errors import UserError
from hs_jax.core.settings import RolloutSettings, Settings
from hs_jax.core.terminal import printable, say
from hs_jax.jobs.contract.description import state_model, tool_surface, transfer_test
from hs_jax.jobs.contract.feedback import error_feedback
from hs_jax.jobs.contract.isolation import isolation
from hs_jax.jobs.contract.markdown import Field, Finding, Verdict, bullets, code
from hs_jax.jobs.contract.rewards import reward_boundary
from hs_jax.jobs.contract.stage import Stage
from hs_jax.jobs.setup.preflight import prepare_arena

_TASKS, _TASKS_FOR_AN_AGENT = 24, 4  # An agent takes seconds to start.
_TURNS, _TOKENS = 4, 200_000


@dataclass(frozen=True)
class Contract:
    name: str
    scope: str
    fields: tuple[Field, ...]

    @property
    def problems(self) -> list[tuple[Field, Finding]]:
        bad = Verdict.HOLE, Verdict.BROKEN
        return [(field, finding) for field in self.fields for finding in field.findings if finding.verdict in bad]

    def markdown(self) -> str:
        listed = bullets(
            f"**{found.verdict}** in {field.title.lower()}: {found.probe}" for field, found in self.problems
        )
        head = [f"# Contract of {code(self.name)}", self.scope, listed or "No probe found a hole."]
        return printable("\n\n".join([*head, *(field.markdown() for field in self.fields)]))


def probe_contract(settings: Settings, harness: str) -> Contract:
    name, *others = parse_set(harness)
    if others:
        raise UserError(f"A contract is for one harness, and {harness} names {1 + len(others)}. Try {name}.")
    key = "tasks.train" if settings.tasks.train else "eval.tasks"
    suites = settings.tasks.train or settings.eval.tasks or "builtin:test"
    probing = _for_probes(settings)
    arena = prepare_arena(probing, None, key, suites, name)
    tasks = arena.tasks[: settings.eval.limit or (_TASKS_FOR_AN_AGENT if is_agent(name) else _TASKS)]

    plain, perturbations = split_name(name)
    faults = tuple(word for word in perturbations if word in FAULTS)
    stage = Stage(perturbed(plain, set(perturbations) - set(faults)), probing, arena.environment, tasks)
    scope = f"Scripted policies probed the first {len(tasks)} of the {len(arena.tasks)} tasks of {code(suites)}."
    if arena.skipped:
        scope += f" That leaves out {len(arena.skipped)} more, which cannot run here."
    if faults:
        scope += f" They ran under {code(stage.name)}, since the other perturbations would only interrupt them."
    say(f"Probing {name} on {len(tasks)} task(s).")
    return Contract(name, scope, asyncio.run(_fields(name, stage, faults, settings.rollout)))


def _for_probes(settings: Settings) -> Settings:
    """They need no workers, but a few turns, and so much room that no agent asks the script for a summary."""
    changes = {
        "rollout.ray": "",
        "rollout.concurrency": min(settings.rollout.concurrency, os.cpu_count() or 1),
        "rollout.max_turns": max(settings.rollout.max_turns, _TURNS),
        "rollout.max_response_tokens": max(settings.rollout.max_response_tokens, _TOKENS),
    }
    return changed(settings, changes)


async def _fields(name: str, stage: Stage, faults: tuple[str, ...], limits: RolloutSettings) -> tuple[Field, ...]:
    first = await stage.play()
    if not first.requests:
        raise UserError(f"{name} cannot be probed, since it asked the model nothing. {describe_failure(first.episode)}")
    stage = dataclasses.replace(stage, offered=first.tools)
    isolated, contained = await isolation(stage)
    return (
        tool_surface(stage),
        await state_model(stage, limits),
        await error_feedback(stage, faults),
        isolated,
        await reward_boundary(stage, contained),
        transfer_test(name, stage),
    )
