"""Checks, before JAX or any weights load, that episodes can run."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hs_jax.acting.harness.external.agent import ExternalHarness
from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.harness.space import load_space
from hs_jax.acting.harness.tools.catalog import corpus_of
from hs_jax.acting.harness.wording import load_wording
from hs_jax.acting.ray.connection import check_address
from hs_jax.acting.rollout.episode import Environment
from hs_jax.acting.sandbox.doctor import require_sandbox
from hs_jax.acting.sandbox.factory import image_digest, require_images, with_task_image
from hs_jax.acting.tasks.catalog import Catalog, open_catalog
from hs_jax.acting.tasks.judge import judge_of
from hs_jax.acting.tasks.needs import JUDGE, by_reason, skip_reason
from hs_jax.core.design.perturbations import split_name
from hs_jax.core.design.sets import parse_set
from hs_jax.core.errors import UserError, first_few
from hs_jax.core.files.text import user_path
from hs_jax.core.plugins import load_plugin
from hs_jax.core.settings import SandboxSettings, Settings
from hs_jax.core.terminal import warn
from hs_jax.jobs.setup.agents import check_agents
from hs_jax.jobs.setup.models import Model
from hs_jax.jobs.setup.own_code import check_own_code, grader_sources, needs_sandbox, try_own_code
from hs_jax.workdir.layout import task_fingerprints

Mix = Sequence[tuple[Sequence[str], float]]


@dataclass(frozen=True)
class Arena:
    """Tasks and harnesses that are known to load, and the environment of their episodes."""

    environment: Environment
    tasks: list[str]
    harnesses: tuple[str, ...]
    fingerprints: dict[str, str]  # Of what the config only points at, by config key.
    skipped: dict[str, str] = field(default_factory=dict)  # The tasks that cannot run here, and why.
    mix: Mix = ()  # Each task set with its weight, if any has one.
    has_sandbox: bool = True  # One that is the same for all its tasks.


def check_sandbox(settings: Settings, catalog: Catalog, has_agents: bool = False) -> bool:
    """Whether episodes need one. Those that do not can run on a machine that has none."""
    if not (has_agents or needs_sandbox(catalog, settings.tools)):
        return False
    if catalog.has_own_images:
        require_images(settings.sandbox)
    advice = asyncio.run(require_sandbox(settings.sandbox, catalog.uses_sandbox_image))
    if not settings.sandbox.network and (asking := list(filter(catalog.asks_for_network, catalog.entries))):
        warn(
            f"{len(asking)} task(s) ask for the network, which stays closed: {first_few(asking)}. Tests that install "
            "packages then give 0. `hs-jax tasks check --json` marks all, and sandbox.network opens it."
        )
    needs_extras = any(suite.needs_extras for suite in catalog.suites.values())
    for finding in advice:
        if needs_extras or finding.subject == "network":
            warn(f"{finding.subject}: {finding.detail}. {finding.fix}")
    return True


def _check_images(settings: Settings, catalog: Catalog) -> dict[str, str]:
    """The fingerprint of each image, once those of the tasks are known to start."""
    of_tasks = {name: with_task_image(settings.sandbox, name) for name in sorted(catalog.images)}
    for sandbox in of_tasks.values():
        asyncio.run(require_sandbox(sandbox))
    chosen = {"sandbox.image": settings.sandbox} | {f"the image {name}": own for name, own in of_tasks.items()}
    return {key: image_digest(sandbox) for key, sandbox in chosen.items() if sandbox.image}


async def _skipped(catalog: Catalog, settings: Settings) -> dict[str, str]:
    reasons = {key: await skip_reason(needs, settings) for key, needs in catalog.needs.items()}
    skipped = {key: reason for key, reason in reasons.items() if reason}
    if len(skipped) == len(reasons):
        raise UserError("\n".join(["No task can run.", *by_reason(skipped)]))
    for line in by_reason(skipped):
        warn(line)
    return skipped


def _check_judge(settings: Settings, catalog: Catalog, tasks: Sequence[str]) -> dict[str, str]:
    """Its fingerprint, if it has a say in a score. Otherwise a run may gain a judge, or change it."""
    if not (judge := judge_of(settings.judge)) or not any(JUDGE in catalog.needs[key] for key in tasks):
        return {}
    asyncio.run(judge.check())
    return {f"judge.{key}": str(getattr(settings.judge, key)) for key in ("model", "max_chars", "body")}


def _with_absolute_image(sandbox: SandboxSettings) -> SandboxSettings:
    """A worker runs in another folder, and an unpacked image is too large to be sent there."""
    is_folder = sandbox.image and sandbox.kind == "bubblewrap" and not sandbox.plugin
    return replace(sandbox, image=str(user_path(sandbox.image).resolve())) if is_folder else sandbox


def _agents_at_once(settings: Settings, tasks_key: str, tasks: int, agents: int) -> int:
    train, rollout = settings.train, settings.rollout
    if tasks_key != "tasks.train":
        return min(rollout.concurrency, min(tasks, settings.eval.limit or tasks) * agents * settings.eval.runs)
    in_flight = train.tasks_per_step * rollout.group_size * min(train.staleness + 1, train.steps)
    return rollout.concurrency if settings.schedule.plugin else min(rollout.concurrency, in_flight)


def _mix(catalog: Catalog, tasks: Sequence[str], tasks_key: str) -> Mix:
    if not any(own.weight for own in catalog.sets.values()):
        return ()
    if tasks_key != "tasks.train":
        warn(f"{tasks_key} has weights, which only training uses. Here each task counts once.")
    return [(keys, own.weight or 1.0) for own, keys in catalog.by_set(tasks).items()]


def prepare_arena(settings: Settings, model: Model | None, tasks_key: str, suites: str, harness_set: str) -> Arena:
    """`tasks_key` is the config key that `suites` came from."""
    if not suites.strip(", "):
        raise UserError(f"{tasks_key} is not set. Add --config.{tasks_key}=...")
    if settings.rollout.ray:
        check_address(settings.rollout.ray)
    harnesses, (_, added) = parse_set(harness_set), load_space(settings.harnesses.space)
    made = [make_harness(name, settings.harnesses, settings.tools) for name in harnesses]
    for reference in filter(None, (settings.engine.plugin, settings.rollout.chat)):
        load_plugin(reference)
    catalog = open_catalog(suites, settings.tasks)
    moving = [name for name in harnesses if "moved" in split_name(name)[1]]
    if moving and catalog.has_own_images:
        raise UserError(f"Harbor tasks name their files by full paths, so they cannot run under {moving[0]}.")
    fingerprints = {tasks_key: catalog.fingerprint(), **task_fingerprints(tasks_key, catalog.digests)}
    fingerprints |= grader_sources(catalog)
    for spec, own in catalog.sets.items():  # So that a refusal can name the option.
        fingerprints |= {f"@{o} of {catalog.suites[spec].name} in {tasks_key}": text for o, text in own.options.items()}
    if settings.harnesses.wording:
        fingerprints["harnesses.wording"] = load_wording(settings.harnesses.wording).digest
    # So that a code keeps its meaning over a resume. The report reads the names here, and need run no user's file.
    fingerprints |= {f"the level {code}": level.name for code, level in added.items()}
    if corpus := corpus_of(settings.tools):
        fingerprints["tools.search"] = corpus.digest
    agents = [harness for harness in made if isinstance(harness, ExternalHarness)]
    fingerprints |= {agent.name: agent.definition.digest for agent in agents}
    has_sandbox = check_sandbox(settings, catalog, bool(agents)) and catalog.uses_sandbox_image
    fingerprints |= _check_images(settings, catalog)
    skipped = asyncio.run(_skipped(catalog, settings))
    tasks = [key for key in catalog.entries if key not in skipped]
    check_own_code(catalog, tasks, harnesses, settings)
    fingerprints |= _check_judge(settings, catalog, tasks)
    try_own_code(catalog, tasks, settings)
    if skipped and tasks_key == "tasks.train":  # A schedule draws from the tasks that can run.
        fingerprints[tasks_key] += hashlib.sha256(ascii(list(skipped)).encode()).hexdigest()
    if model:
        model.template(settings.model)

    environment = Environment(
        suites,
        model.folder if model else None,
        settings.model.thinking,
        settings.tasks,
        settings.harnesses,
        settings.tools,
        settings.rollout,
        _with_absolute_image(settings.sandbox),
        model.own_syntax if model else False,
        settings.model.image_size,
    )
    check_agents(agents, environment, tasks, _agents_at_once(settings, tasks_key, len(tasks), len(agents)))
    return Arena(environment, tasks, harnesses, fingerprints, skipped, _mix(catalog, tasks, tasks_key), has_sandbox)
