"""One episode, from its spec to its record. It writes nothing, and can run in any process."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hs_jax.acting.browser.tools import visit_of, with_open_page
from hs_jax.acting.browser.visit import Visit
from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.chat.template import ChatTemplate, load_template
from hs_jax.acting.harness.agent import WhiteBoxHarness
from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.factory import harness_for, suited_to
from hs_jax.acting.harness.tools.catalog import discreet
from hs_jax.acting.rollout.clock import ClockedEngine
from hs_jax.acting.rollout.failures import WENT_ON
from hs_jax.acting.rollout.proxied import EpisodeProxy, make_toolbox
from hs_jax.acting.rollout.upcoming import prepare_images
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.tasks.attempt import begin_attempt
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.acting.tasks.harbor.trial import machine_of, trial_of
from hs_jax.acting.tasks.judge import Judge
from hs_jax.acting.tasks.workspace import grade_workspace, prepare_workspace
from hs_jax.core.errors import (
    AgentCrashError,
    ContextOverflowError,
    EngineError,
    JudgeError,
    PromptTooLongError,
    SandboxError,
    ToolError,
)
from hs_jax.core.files.text import user_path
from hs_jax.core.plugins import users_traceback
from hs_jax.core.protocols import Chat, Engine, Harness, ImageLimitError, LimitReachedError, Session, Task, TextEngine
from hs_jax.core.redaction import redact
from hs_jax.core.settings import HarnessSettings, RolloutSettings, SandboxSettings, TaskSettings, ToolSettings
from hs_jax.core.trajectory.episode import UNSCORED, Episode, Status
from hs_jax.core.trajectory.messages import Message
from hs_jax.core.trajectory.pruning import count_dead_leaves, main_transcript, prune

_FAILURES = {
    SandboxError: Status.SANDBOX_ERROR,
    EngineError: Status.ENGINE_ERROR,
    JudgeError: Status.JUDGE_ERROR,
    PromptTooLongError: Status.PROMPT_TOO_LONG,
}


@dataclass(frozen=True)
class Environment:
    """What the episodes of a run have in common. Paths and plugin references only, so that it pickles."""

    suites: str
    model_folder: Path | None  # None for a model behind a `TextEngine`.
    thinking: bool
    tasks: TaskSettings
    harnesses: HarnessSettings
    tools: ToolSettings
    rollout: RolloutSettings
    sandbox: SandboxSettings
    own_syntax: bool = True  # Of tool calls. Otherwise they are in Hermes form.
    image_size: int = 0

    @property
    def template(self) -> ChatTemplate | None:
        folder = self.model_folder
        return load_template(user_path(folder), self.thinking, self.own_syntax, self.image_size) if folder else None


@dataclass(frozen=True)
class EpisodeSpec:
    task: str
    harness: str
    step: int
    rollout: int
    seed: int
    environment: Environment
    task_seed: int = 0  # For its environment and its user. A group shares it.
    upcoming: tuple[str, ...] = ()  # Tasks whose images will soon be needed.

    def ended(self, status: Status, **record: Any) -> Episode:
        return Episode(
            task=self.task,
            harness=self.harness,
            step=self.step,
            rollout=self.rollout,
            seed=self.seed,
            status=status,
            **record,
        )


async def run_episode(spec: EpisodeSpec, engine: Engine | TextEngine, judge: Judge | None = None) -> Episode:
    """Never raises, unless it is cancelled: a failure is an episode with a status and no grade."""
    environment = spec.environment
    clock: ClockedEngine | None = None
    chat: Chat | None = None
    proxy: EpisodeProxy | None = None
    visit: Visit | None = None
    transcript: list[Message] = []
    grade, changed = None, dict[str, str]()
    try:
        catalog = open_catalog(environment.suites, environment.tasks)
        prepare_images(catalog, (spec.task, *spec.upcoming), environment.sandbox)
        backstage = Backstage(environment.sandbox, judge)
        attempt = await begin_attempt(catalog, spec.task, backstage, environment.tools, spec.task_seed)
        task, visit = attempt.task, visit_of(attempt.task)
        clock = ClockedEngine(engine, min(task.max_seconds, environment.rollout.max_seconds))
        user = functools.partial(clock.wait_for, attempt.user) if attempt.user else None
        harness = harness_for(spec.harness, environment.harnesses, environment.tools, task, user)
        harness = suited_to(harness, environment.template)
        agent = harness if isinstance(harness, ExternalHarness) else None
        budget = make_budget(environment.template, environment.rollout)
        chat = make_chat(clock, environment.template, budget, spec.seed, f"{spec.task} {spec.harness} {spec.step}")
        limits = catalog.sandbox_for(spec.task, task, environment.sandbox)
        limits = agent.with_mounts(limits) if agent else limits
        is_exposed = limits.network or limits.kind == "kubernetes"
        async with backstage, make_sandbox(limits, task.workspace, machine_of(task)) as sandbox:
            before, task = await prepare_workspace(task, sandbox), await with_open_page(task)
            tools = discreet(task.tools)
            toolbox = make_toolbox(tools, sandbox, environment.tools.max_output_chars)
            async with (proxy := EpisodeProxy(harness, chat, budget, sandbox, toolbox, is_exposed)):
                turns = environment.rollout.max_turns
                session = Session(
                    prompt=task.prompt if isinstance(harness, WhiteBoxHarness) else _as_one_prompt(task),
                    chat=chat,
                    sandbox=sandbox,
                    seed=spec.seed,
                    max_turns=turns,
                    endpoint=proxy.endpoint,
                    tools=tools,
                    transcript=transcript,
                )
                status, error = await _converse(harness, session, task, proxy, clock)
            if not transcript:  # The harness kept no record of its own.
                told = main_transcript(prune(chat.calls))
                transcript += map(agent.with_canonical_calls, told) if agent else told
            if status in UNSCORED:
                error = error or f"The harness ended the episode as {status}."
            else:
                grade, changed = await grade_workspace(task, sandbox, transcript, before)
                grade = replace(grade, output=redact(grade.output))
                error = "\n".join(filter(None, [error, *(WENT_ON + raised for raised in attempt.exceptions[:1])]))
    except Exception as failure:
        status, grade = _FAILURES.get(type(failure), Status.WORKER_ERROR), None
        error = users_traceback(failure) if status is Status.WORKER_ERROR else str(failure)
    calls = tuple(chat.calls) if chat else ()
    calls = prune(calls) if proxy and proxy.url else calls  # A harness that uses the chat itself names the roles.
    return spec.ended(
        status,
        grade=grade,
        error=redact(error),
        changed_files=changed,
        seconds=round(clock.seconds, 3) if clock else 0.0,
        messages=tuple(transcript),
        calls=calls,
        dropped=count_dead_leaves(calls) > environment.rollout.max_dead_leaves,
        screens=tuple(visit.screens) if visit else (),
    )


def _as_one_prompt(task: Task) -> str:
    """An agent has a system prompt of its own, and takes no earlier turns."""
    leads = {"system": "", "user": "I said:\n", "assistant": "You said:\n", "tool": "A tool said:\n"}
    earlier = [leads[message.role] + message.content for message in task.history]
    has_turns = any(message.role != "system" for message in task.history)
    return "\n\n".join([*earlier, "Now I say:\n" * has_turns + task.prompt])


async def _converse(
    harness: Harness, session: Session, task: Task, proxy: EpisodeProxy, clock: ClockedEngine
) -> tuple[Status, str]:
    """A harness takes one prompt, so it is started again for each follow-up. All share the episode's limits."""
    if trial := trial_of(task):
        clock.allow(trial.stage.seconds)
    status, error = await _act(harness, session, proxy, clock)
    asked, said = session.prompt, list[str]()
    for follow_up in task.follow_ups:
        step_timed_out = trial and status is Status.TIME_LIMIT and clock.has_time_left
        if status is not Status.COMPLETED and not step_timed_out:
            break
        replies = [call.reply.message.content for call in session.chat.calls if call.role == "main"]
        if (turns := session.max_turns - len(replies)) <= 0:
            return Status.TURN_LIMIT, ""
        if trial:
            try:
                if not await trial.advance():
                    break
            except LimitReachedError as limit:
                return limit.status, ""
            clock.allow(trial.stage.seconds)
        said = [] if follow_up.new_conversation else [*said, f"I said:\n{asked}", f"You said:\n{''.join(replies[-1:])}"]
        asked = follow_up.prompt
        prompt = "\n\n".join(["Our conversation so far:", *said, f"Now I say:\n{asked}"]) if said else asked
        status, error = await _act(harness, replace(session, prompt=prompt, max_turns=turns), proxy, clock)
    main = [call.reply for call in session.chat.calls if call.role == "main"]
    if status is Status.COMPLETED and main and main[-1].in_thought:  # To a harness that looks like an empty answer.
        return Status.UNFINISHED_THOUGHT, error
    return status, error


async def _act(harness: Harness, session: Session, proxy: EpisodeProxy, clock: ClockedEngine) -> tuple[Status, str]:
    """The status, and what an agent said as it crashed."""
    earlier = len(session.chat.calls)
    try:
        async with clock.time_limit():
            return Status(await proxy.oversee(harness.run(session))), ""
    except Exception as raised:
        error: BaseException = raised
        while isinstance(error, BaseExceptionGroup):  # From a harness that works in several tasks.
            error = error.exceptions[0]
        if isinstance(error, ImageLimitError):
            if not session.chat.calls:
                raise PromptTooLongError(str(error)) from error
            return error.status, str(error)
        if proxy.url and not session.chat.calls and isinstance(error, AgentCrashError | LimitReachedError):
            raise SandboxError(f"The agent ended before the model had answered. {error}") from error
        if isinstance(error, AgentCrashError):  # Some exit with an error after their final answer.
            last = session.chat.calls[-1]
            is_final = last.role == "main" and not (last.reply.message.tool_calls or last.reply.truncated)
            answered = is_final and len(session.chat.calls) > earlier
            return Status.COMPLETED if answered else Status.AGENT_CRASHED, str(error)
        if earlier and isinstance(error, SandboxError) and isinstance(error.__cause__, ToolError):
            return Status.AGENT_CRASHED, str(error)  # Its files could be written until the policy had acted.
        if isinstance(error, ContextOverflowError):
            return Status.TOKEN_LIMIT, ""
        if isinstance(error, LimitReachedError):
            return error.status, ""
        raise error from error.__cause__
