"""Checks, before any weights load, that each agent is installed, starts, and has room in the model's context."""

import asyncio
import dataclasses
import os
from collections.abc import Sequence

from hs_jax.acting.chat.factory import make_budget
from hs_jax.acting.chat.text import count_characters
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.external.install import is_installed
from hs_jax.acting.rollout.episode import Environment, EpisodeSpec, run_episode
from hs_jax.acting.rollout.failures import lacks_its_image
from hs_jax.acting.rollout.pool import map_concurrently
from hs_jax.core.errors import EngineError, UserError
from hs_jax.core.protocols import ReplyRequest, Sample, SampleRequest
from hs_jax.core.terminal import say, warn
from hs_jax.core.trajectory.episode import Status
from hs_jax.core.trajectory.messages import Reply

_START_SECONDS = 180.0
_TRIED = 10  # Tasks, until one has an image that works.
_BYTES_PER_AGENT = 1 << 30
_LIMITS = "rollout.max_prompt_tokens + rollout.max_response_tokens"


class _Measure:
    """An engine that notes the first prompt's length, and then ends the episode."""

    tokens = 0

    async def generate(self, request: SampleRequest) -> Sample:
        self.tokens = len(request.prompt)
        raise EngineError

    async def reply(self, request: ReplyRequest) -> Reply:
        self.tokens = count_characters(request.messages, request.tools) // 4
        raise EngineError


def check_agents(
    agents: Sequence[ExternalHarness], environment: Environment, tasks: Sequence[str], at_once: int
) -> None:
    if missing := " ".join(agent.name for agent in agents if not is_installed(agent.definition.install)):
        raise UserError(f"Not installed: {missing}. Run: hs-jax harness install {missing}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    large_and_here = any(agent.definition.install.npm for agent in agents) and not environment.rollout.ray
    if large_and_here and environment.sandbox.kind != "kubernetes" and at_once * _BYTES_PER_AGENT > memory:
        fitting = max(memory // _BYTES_PER_AGENT, 1)
        warn(f"{at_once} agent CLIs at once may not fit in memory. Try --config.rollout.concurrency={fitting}.")
    rollout = dataclasses.replace(environment.rollout, max_seconds=_START_SECONDS, chat="")
    environment = dataclasses.replace(environment, rollout=rollout)
    specs = [[EpisodeSpec(task, agent.name, 0, 0, 0, environment) for task in tasks[:_TRIED]] for agent in agents]
    asyncio.run(map_concurrently(_check, specs, os.cpu_count() or 1))


async def _check(specs: Sequence[EpisodeSpec]) -> None:
    measure, template = _Measure(), specs[0].environment.template
    for spec in specs:
        if not lacks_its_image(episode := await run_episode(spec, measure)):
            break
    window = make_budget(template, spec.environment.rollout).window
    if episode.status is Status.PROMPT_TOO_LONG:
        is_the_models = template and window == template.context_tokens
        advice = "That is the model's limit: choose another model or agent." if is_the_models else f"Raise {_LIMITS}."
        raise UserError(f"{spec.harness} does not fit. {episode.error} {advice}")
    if not measure.tokens:
        raise UserError(f"{spec.harness} does not start. {episode.error.strip()}")
    share = f"{spec.harness}: the first prompt takes {'' if template else 'about '}{measure.tokens} of {window} tokens."
    if measure.tokens > window / 2:
        warn(f"{share} It may compact at every turn. The context is {_LIMITS}, or the model's if that is less.")
    else:
        say(share)
