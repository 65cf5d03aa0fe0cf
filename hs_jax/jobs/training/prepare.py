"""What a training run will do, checked before JAX or any weights load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hs_jax.acting.chat.budget import longest_sequence
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.harness.space import load_space
from hs_jax.core.config import DEFAULTS, changed, flatten
from hs_jax.core.design.sets import differing_only_in_perturbations, parse_set
from hs_jax.core.design.space import check_codes
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import load_plugin
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say, warn
from hs_jax.jobs.evaluation.evaluator import Evaluator
from hs_jax.jobs.setup.models import Model, with_pinned_wording, with_tool_syntax
from hs_jax.jobs.setup.preflight import Arena, prepare_arena
from hs_jax.jobs.training.branch import locate_start, seed_of_branch
from hs_jax.jobs.training.examples import Examples, read_examples
from hs_jax.jobs.training.refill import check_refill
from hs_jax.jobs.training.rules import check_rules
from hs_jax.learning.model.architecture import read_architecture
from hs_jax.learning.schedule.assignment import repeats_of
from hs_jax.workdir.layout import Change, Parent, RunRecord
from hs_jax.workdir.reader import StoredRun

_FEW_UPDATES = 100  # At the default rate, they add up to half of what the SmolLM2 study takes.


@dataclass(frozen=True)
class Plan:
    settings: Settings
    model: Model
    source: Arena | Examples  # What RL, or else SFT, learns from.
    evaluator: Evaluator | None
    parent: Parent | None = None
    changes: Sequence[Change] = ()

    @property
    def command(self) -> str:
        return "train" if isinstance(self.source, Arena) else "sft"

    @property
    def data_seed(self) -> int:
        """Of the batches and their episodes. Evaluations keep `seed`, so that they pair with the parent's."""
        return seed_of_branch(self.command, self.settings.seed, self.parent)

    @property
    def template(self) -> ChatTemplate:
        return self.model.template(self.settings.model)

    @property
    def longest_sequence(self) -> int:
        return longest_sequence(self.settings.rollout, self.template.context_tokens)

    @property
    def trained_under(self) -> list[str]:
        return sorted({*self.model.trained_under, *self.source.harnesses})

    @property
    def record(self) -> RunRecord:
        fingerprints = self.model.fingerprints(self.settings.model) | self.source.fingerprints
        fingerprints |= self.evaluator.arena.fingerprints if self.evaluator else {}
        record = RunRecord.of(self.command, self.settings, fingerprints, self.trained_under)
        return replace(record, directory=str(Path.cwd()), changes=self.changes, parent=self.parent)


def longest_row(settings: Settings, context_tokens: int) -> int:
    longest = longest_sequence(settings.rollout, context_tokens)
    if 0 < settings.train.row_tokens < longest:
        raise UserError(
            f"train.row_tokens={settings.train.row_tokens} cannot hold a sequence of {longest} tokens. "
            "Raise it, set it to 0, or lower rollout.max_prompt_tokens and rollout.max_response_tokens."
        )
    return settings.train.row_tokens or longest


def plan_rl(settings: Settings, workdir: StoredRun | None = None) -> Plan:
    check_rules("train", settings)
    settings, model, parent = _with_model(settings, workdir)
    if settings.schedule.plugin:
        load_plugin(settings.schedule.plugin)
    arena = prepare_arena(settings, model, "tasks.train", settings.tasks.train, settings.harnesses.train)
    check_refill(settings, len(arena.tasks))
    plan = _checked(settings, model, arena, parent)

    arms, kind = len(arena.harnesses), settings.schedule.kind
    schedule = settings.schedule.plugin or f"{kind}, K = {repeats_of(settings.schedule, arms)}"
    say(f"{model.path} on {len(arena.tasks)} tasks under {arms} harnesses ({schedule}).")
    if kind == "bandit" and not settings.schedule.plugin and settings.bandit.warmup_steps >= settings.train.steps:
        warn(
            f"bandit.warmup_steps={settings.bandit.warmup_steps} takes all of train.steps, so the bandit never chooses."
        )
    if settings.train.replay_routes and read_architecture(model.folder).experts and _predates_replay(workdir):
        warn("This run began without route replay, and goes on with it. For none, --change train.replay_routes.")
    _report_overlap(plan)
    return plan


def _predates_replay(workdir: StoredRun | None) -> bool:
    return bool(workdir and workdir.exists() and "train.replay_routes" not in flatten(workdir.read_record().config))


def plan_sft(settings: Settings, workdir: StoredRun | None = None) -> Plan:
    check_rules("sft", settings)
    settings, model, parent = _with_model(settings, workdir)
    examples = read_examples(settings.sft)
    examples.check_images(model.template(settings.model), settings.rollout)
    if settings.sft.epochs:
        steps = math.ceil(settings.sft.epochs * len(examples.items) / settings.sft.batch_size)
        settings = changed(settings, {"train.steps": steps})
    plan = _checked(settings, model, examples, parent)

    epochs = settings.train.steps * settings.sft.batch_size / len(examples.items)
    left_out = f" {examples.left_out} more have no reward or one below sft.min_reward." if examples.left_out else ""
    say(f"{model.path} on {len(examples.items)} examples, for {epochs:.3g} epochs.{left_out}")
    _report_overlap(plan)
    return plan


def _with_model(settings: Settings, workdir: StoredRun | None) -> tuple[Settings, Model, Parent | None]:
    model, parent = locate_start(settings.model, workdir)
    read_architecture(model.folder)  # It refuses what the decoder does not implement.
    return with_pinned_wording(settings, model), with_tool_syntax(model, settings.model, workdir), parent


def _checked(settings: Settings, model: Model, source: Arena | Examples, parent: Parent | None) -> Plan:
    plan = Plan(settings, model, source, Evaluator(settings, model) if settings.eval.tasks else None, parent)
    longest_row(settings, plan.template.context_tokens)
    _report_short_run(settings)
    if parent:
        order = "" if plan.data_seed == settings.seed else ", and draws other batches than that run"
        say(f"This run starts from step {parent.step} of {model.path}{order}.")
    return plan


def _report_short_run(settings: Settings) -> None:
    """Adam moves a weight by about the learning rate in each update, whatever the gradient's size."""
    train, rate = settings.train, settings.optimizer.learning_rate
    updates = train.steps * train.minibatches * train.epochs
    if rate == DEFAULTS["optimizer.learning_rate"] and updates < _FEW_UPDATES:
        say(
            f"optimizer.learning_rate={rate:g} is meant for {DEFAULTS['train.steps']} updates of RL. This run has "
            f"{updates}, and may gain from a higher rate: see docs/training.md#short-runs."
        )


def _report_overlap(plan: Plan) -> None:
    heldout = parse_set(plan.settings.harnesses.heldout) if plan.settings.harnesses.heldout else ()
    check_codes(heldout, load_space(plan.settings.harnesses.space)[0])
    if overlap := [name for name in heldout if name in plan.trained_under]:
        warn(
            f"{len(overlap)} of the {len(heldout)} held-out harnesses are also trained on, in this run or one that it "
            f"starts from, so a score on them is no held-out result: {', '.join(overlap)}"
        )
    if akin := differing_only_in_perturbations(heldout, plan.trained_under):
        warn(
            f"{len(akin)} of the {len(heldout)} held-out harnesses differ from one that is trained on only in their "
            f"perturbations, so a score on them says nothing about unseen components: {', '.join(akin)}"
        )
    if heldout and plan.source.harnesses and not (overlap or akin):
        say(f"None of the {len(heldout)} held-out harnesses is trained on.")
    tasks = set(plan.source.tasks)
    if plan.evaluator and (shared := tasks.intersection(plan.evaluator.tasks)):
        warn(f"{len(shared)} of the {len(plan.evaluator.tasks)} evaluation tasks are also trained on.")
    elif any(task.startswith("builtin-test/") for task in tasks):
        warn("Tasks of builtin:test are trained on.")
