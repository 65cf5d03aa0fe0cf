"""One function for each command. Each imports what it needs, so that the quick ones start at once."""

import asyncio
import contextlib
import dataclasses
import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection
from statistics import fmean

from ml_collections import ConfigDict

from hs_jax.core.config import load_config, settings_of
from hs_jax.core.design.sets import is_agent, parse_set, shipped_agents
from hs_jax.core.errors import UserError
from hs_jax.core.files.text import user_path
from hs_jax.core.settings import Settings

Command = Callable[[Namespace], int]


def train(arguments: Namespace) -> int:
    """Train with GRPO or PPO across harnesses. Run it again, or with --workdir alone, to resume."""
    from hs_jax.jobs.setup.resume import training_config
    from hs_jax.jobs.training.run import train

    with training_config("train", arguments.config, arguments.overrides, arguments.workdir) as (config, workdir):
        train(config, workdir, change=arguments.change)
    return 0


def sft(arguments: Namespace) -> int:
    """Train on stored episodes or JSONL chats. Run it again, or with --workdir alone, to resume."""
    from hs_jax.jobs.setup.resume import training_config
    from hs_jax.jobs.training.run import sft

    with training_config("sft", arguments.config, arguments.overrides, arguments.workdir) as (config, workdir):
        sft(config, workdir, change=arguments.change)
    return 0


def evaluate(arguments: Namespace) -> int:
    """Score a model over tasks x harnesses x runs. Run it again to resume."""
    from hs_jax.jobs.evaluation.run import evaluate
    from hs_jax.jobs.evaluation.tables import summary_table
    from hs_jax.jobs.setup.policy import began_without_grader

    without = ["tasks.grader"] if began_without_grader(arguments.workdir) else []
    config = _config_with_a_model(arguments, without, also=["eval.tasks"])
    if not config.eval.tasks:
        raise UserError("Name the tasks, as in --tasks=builtin:test.")
    summary = evaluate(config, arguments.workdir)
    print(summary_table(summary))
    return int(bool(summary["failures"] or summary.get("behaviours", {}).get("unlabelled")))


def study(arguments: Namespace) -> int:
    """Train and score arms x seeds, and compare the arms. Run it again to resume."""
    from hs_jax.jobs.study.plan import plan_runs
    from hs_jax.jobs.study.protocol import choose_arms, choose_seeds, load_study

    study = load_study(arguments.config)
    arms, seeds = choose_arms(study, arguments.arms), choose_seeds(study, arguments.seeds)
    runs = plan_runs(arguments.config, study, arms, seeds, arguments.overrides, arguments.workdir)
    from hs_jax.jobs.study.run import redraw_study, run_study, with_merged_runs
    from hs_jax.jobs.study.stages import command_line

    if arguments.dry_run:
        stages = (stage for run in (runs[0].start, *runs) if run for stage in run.stages)
        print(*(command_line(stage, arguments.overrides) for stage in stages), sep="\n")
        return 0
    study = with_merged_runs(arguments.config, study, arguments.overrides, arguments.workdir)
    if arguments.redraw:
        redraw_study(study, runs, arguments.workdir)
        return 0
    return int(not run_study(study, runs, arguments.workdir))


def serve(arguments: Namespace) -> int:
    """Offer a model in four vendors' APIs, and record what your own agent does with it."""
    from hs_jax.jobs.serving.run import serve

    config = _config_with_a_model(arguments, without=["tasks.grader"])  # The user's agent gives the rewards.
    serve(settings_of(config), arguments.workdir, arguments.port)
    return 0


def export(arguments: Namespace) -> int:
    """Write a checkpoint as a Hugging Face folder."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # A live run may hold the accelerator.
    from hs_jax.jobs.training.export import export

    step = export(arguments.workdir, arguments.out, step=arguments.step, dtype=arguments.dtype)
    print(f"Wrote step {step} to {arguments.out}")
    return 0


def plan(arguments: Namespace) -> int:
    """Say whether a config fits a TPU slice or GPUs, without having them."""
    from hs_jax.jobs.capacity.hardware import parse_topology

    settings, hardware = _settings(arguments), parse_topology(arguments.topology)
    os.environ["JAX_PLATFORMS"] = "cpu"  # A live run may hold the accelerator.
    from hs_jax.jobs.capacity.run import describe, plan

    report = plan(settings, hardware)
    print(json.dumps(report) if arguments.json else describe(report))
    return 0


def design(arguments: Namespace) -> int:
    """Print a set of harnesses with its balance and exposure, or generate one for a budget."""
    from hs_jax.cli.design import describe_design

    print(describe_design(_settings(arguments), arguments.harnesses, arguments.budget, arguments.json))
    return 0


def check_tasks(arguments: Namespace) -> int:
    """Load tasks, grade their untouched workspaces, and run their reference solutions."""
    from hs_jax.acting.rollout.pool import map_concurrently
    from hs_jax.acting.tasks.catalog import Catalog
    from hs_jax.acting.tasks.check import TaskCheck, check_task
    from hs_jax.acting.tasks.coverage import coverage, describe_suite
    from hs_jax.acting.tasks.needs import by_reason
    from hs_jax.core.terminal import printable, progress_bar, say, warn
    from hs_jax.jobs.setup.own_code import trials
    from hs_jax.jobs.setup.preflight import check_sandbox

    settings = _settings(arguments)
    catalog = Catalog(arguments.spec, settings.tasks)
    if not catalog.entries:
        raise UserError("SPEC names no tasks.")
    check_sandbox(settings, catalog)
    with progress_bar("tasks") as bar:
        progress = bar.add_task("", total=len(catalog.entries))

        async def check(key: str) -> TaskCheck:
            result = await check_task(catalog, key, settings)
            bar.advance(progress)
            return result

        limit = min(settings.rollout.concurrency, 2 * (os.cpu_count() or 1))
        results = asyncio.run(map_concurrently(check, catalog.entries, limit))

    graded = [key for key, result in zip(catalog.entries, results, strict=True) if result.reward is not None]
    trials(catalog, graded, settings)  # Which refuses a reward that only seems to work.
    problems = [result for result in results if result.status not in ("ok", "skipped")]
    skipped = {f"{result.suite}/{result.id}": result.detail for result in results if result.status == "skipped"}
    suites = coverage(catalog, catalog.entries.keys() - skipped, settings)
    for problem in problems:
        say(f"{problem.suite}/{problem.id}: {problem.status}\n{problem.detail.strip()[-1000:]}")
    if noisy := [result for result in results if result.status == "ok" and result.detail]:
        first = noisy[0]
        warn(f"{len(noisy)} page(s) had errors. Those of {first.suite}/{first.id}:\n{printable(first.detail)}")
    if arguments.json:
        asking = ({"asks_for_network": True} if catalog.asks_for_network(key) else {} for key in catalog.entries)
        rows = [dataclasses.asdict(result) | asks for result, asks in zip(results, asking, strict=True)]
        print(json.dumps({"tasks": rows, "suites": suites}))
    else:
        counts = Counter(result.status for result in results)
        print(f"{len(results)} tasks: {', '.join(f'{count} {status}' for status, count in counts.most_common())}.")
        if idle := [result.reward for result in results if result.reward is not None]:
            print(f"Doing nothing earns {fmean(idle):.4f} on average, and above 0 on {sum(r > 0 for r in idle)}.")
        if solved := [result.solution_reward for result in results if result.solution_reward is not None]:
            print(f"The {len(solved)} reference solutions earn {fmean(solved):.4f} on average.")
        else:
            print("No reference solution was run, so nothing shows that these tasks can be solved.")
        described = [line for name, suite in suites.items() for line in describe_suite(name, suite)]
        print(printable("\n".join([*described, *by_reason(skipped)])))
    statuses = {problem.status for problem in problems}
    return 2 if "invalid" in statuses else int(bool(statuses))


def write_tasks(arguments: Namespace) -> int:
    """Write built-in tasks in ClawGym's form, as examples for your own."""
    from hs_jax.acting.tasks.builtin.suite import BuiltinSuite
    from hs_jax.acting.tasks.write import write_tasks

    if not arguments.spec.startswith("builtin:"):
        raise UserError(f"Only built-in tasks can be written, such as builtin:test, not {arguments.spec}.")
    suite = BuiltinSuite(arguments.spec.removeprefix("builtin:"), Settings().tasks)
    print(f"Wrote {write_tasks(suite, user_path(arguments.out))} tasks to {arguments.out}")
    return 0


def show_harness(arguments: Namespace) -> int:
    """Print what the model would see under a harness, or how an agent is started."""
    from hs_jax.acting.harness.agent import WhiteBoxHarness
    from hs_jax.acting.harness.external.agent import ExternalHarness
    from hs_jax.acting.harness.factory import suited_to
    from hs_jax.acting.harness.gui.harness import BrowserHarness
    from hs_jax.acting.harness.preview import preview
    from hs_jax.jobs.setup.models import locate_model, with_pinned_wording, with_tool_syntax
    from hs_jax.jobs.setup.own_code import harness_to_show

    settings, template = _settings(arguments), None
    if (path := settings.model.path) == "nano" or (path and user_path(path).is_dir()):  # Nothing is downloaded.
        model = with_tool_syntax(locate_model(settings.model), settings.model)
        settings = with_pinned_wording(settings, model)
        with contextlib.suppress(UserError):  # A preview needs no tokenizer.
            template = model.template(settings.model)
    for name in parse_set(arguments.name):
        harness = suited_to(harness_to_show(name, settings), template)
        if not isinstance(harness, WhiteBoxHarness | ExternalHarness | BrowserHarness):
            raise UserError(f"{name} is a program of its own, so what it shows is known only by running it.")
        print(f"# {name}\n")
        for title, text in preview(harness).items():
            print(f"===== {title} =====\n{text}\n")
    return 0


def probe_contract(arguments: Namespace) -> int:
    """Probe a harness, and print its training contract as Markdown. Exits 1 if a probe finds a hole."""
    from hs_jax.jobs.contract.document import probe_contract

    contract = probe_contract(_settings(arguments), arguments.name)
    print(contract.markdown())
    return int(bool(contract.problems))


def install_harness(arguments: Namespace) -> int:
    """Install agent CLIs, each with its own Node.js, into a cache."""
    from hs_jax.acting.harness.external.agent import ExternalHarness
    from hs_jax.acting.harness.external.install import folder_of, install, is_installed
    from hs_jax.core.terminal import say

    names = parse_set(",".join(arguments.names))
    if not (agents := [ExternalHarness.named(name) for name in names if is_agent(name)]):
        raise UserError(f"Only agents need installing. Choose from {', '.join(shipped_agents())}, or FILE.toml.")
    for agent in agents:
        packages = agent.definition.install
        if not is_installed(packages):
            say(f"Installing {', '.join(packages.names)}.")
            install(packages)
        print(f"{agent.name} is in {folder_of(packages)}" if packages.names else f"{agent.name} needs no packages.")
    return 0


def doctor(arguments: Namespace) -> int:
    """Check that this machine can train, and name the fix for what is missing."""
    from hs_jax.acting.sandbox.doctor import examine
    from hs_jax.jobs.setup.devices import examine_devices

    findings = [*asyncio.run(examine(_settings(arguments).sandbox)), examine_devices()]
    for finding in findings:
        mark = "ok" if not finding.fix else "FAIL" if finding.required else "warn"
        print(f"{mark:4}  {finding.subject}: {finding.detail}" + (f"\n      {finding.fix}" if finding.fix else ""))
    return int(any(finding.fix and finding.required for finding in findings))


def _config_with_a_model(arguments: Namespace, without: Collection[str], also: Collection[str] = ()) -> ConfigDict:
    """A workdir brings the keys of its episodes, `without` some and `also` others."""
    from hs_jax.jobs.setup.policy import acting_config_of

    flags = {key: value for key, value in vars(arguments).items() if "." in key and value is not None}
    overrides = arguments.overrides | flags
    if "model.path" in overrides:
        overrides.setdefault("endpoint.url", "")
        if arguments.config is None:
            overrides |= acting_config_of(overrides["model.path"], {*overrides, *without}, also)
    config = load_config(arguments.config or "base", overrides)
    if not (config.model.path or config.endpoint.url):
        raise UserError("Name a model: --model=ID|DIR, or --endpoint=URL with --endpoint-model=NAME.")
    return config


def _settings(arguments: Namespace) -> Settings:
    return settings_of(load_config(arguments.config, arguments.overrides))
