"""The command line. A user's mistake exits 2 with a message and no traceback."""

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence

from hs_jax.core.errors import REFUSALS, EngineError, UserError
from hs_jax.core.files.logs import explaining_a_full_disk
from hs_jax.core.redaction import redact

_OVERRIDE = "--config."
_OVERRIDE_HELP = "Any config key can be set as --config.SECTION.KEY=VALUE; see docs/configuration.md."


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would miss PyTorch aloud.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        words, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = _parser().parse_args(words)
        if overrides and "config" not in arguments:
            raise UserError(f"This command takes no config, so {_OVERRIDE}{next(iter(overrides))} has no meaning.")
        arguments.overrides = overrides
        with explaining_a_full_disk("the disk"):
            status = arguments.command(arguments)
            sys.stdout.flush()
        return status
    except (UserError, EngineError) as error:
        print(f"hs-jax: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1  # After an engine's failure another try may work.
    except KeyboardInterrupt:
        print("hs-jax: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in REFUSALS:
            raise
        print(f"hs-jax: Cannot use {redact(str(error.filename or 'a file'))}: {error.strerror}.", file=sys.stderr)
        return 2


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    words, overrides = [], {}
    remaining = iter(argv)
    for word in remaining:
        if not word.startswith(_OVERRIDE):
            words.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{word} needs a value: {word}=VALUE.")
        overrides[key] = value
    return words, overrides


def _parser() -> argparse.ArgumentParser:
    from hs_jax.cli import commands, results  # Here, so that a Ctrl-C while it loads gives no traceback.

    parser = argparse.ArgumentParser(
        prog="hs-jax", description="Train LLM agents that keep working when their harness changes.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"hs-jax {importlib.metadata.version('hs-jax')}")
    top = parser.add_subparsers(required=True, metavar="COMMAND")

    def group(name: str, summary: str) -> argparse._SubParsersAction:
        return top.add_parser(name, help=summary).add_subparsers(required=True, metavar="COMMAND")

    def add(
        parent: argparse._SubParsersAction,
        name: str,
        command: commands.Command,
        configurable: bool = True,
        without_config: str = "",
    ) -> argparse.ArgumentParser:
        """With `without_config`, which says what holds then, `--config` is None unless it is given."""
        epilog = _OVERRIDE_HELP if configurable else None
        sub = parent.add_parser(
            name, help=command.__doc__, description=command.__doc__, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        if configurable:
            default, said = (None, without_config) if without_config else ("base", "base")
            sub.add_argument("--config", default=default, metavar="NAME|FILE", help=f"default: {said}")
        return sub

    stored = "the stored config of a run that resumes, or else base"
    train = add(top, "train", commands.train, without_config=stored)
    sft = add(top, "sft", commands.sft, without_config=stored)
    evaluate, serve = add(top, "eval", commands.evaluate), add(top, "serve", commands.serve)
    study = add(top, "study", commands.study)
    for command in (train, sft, evaluate, serve, study):
        command.add_argument("--workdir", required=True, metavar="DIR")
    for command in (train, sft):
        command.add_argument(
            "--change", action="store_true", help="resume with a changed learning rate or like setting, and record it"
        )

    study.add_argument("--arms", default="*", metavar="NAME[,NAME]", help="run only these; * matches any text")
    study.add_argument("--seeds", metavar="N[,N]", help="default: those of the config")
    idle = study.add_mutually_exclusive_group()
    idle.add_argument("--dry-run", action="store_true", help="print each run's commands, and start nothing")
    idle.add_argument(
        "--redraw",
        action="store_true",
        help="write the tables and figure of the results so far. A copied ARM/seed_N/result.json stands for a run "
        "without a workdir, and is refused if its settings, paths included, are not the config's",
    )

    # Each of these flags is short for the config key that it stores to.
    for command in (evaluate, serve):
        command.set_defaults(config=None)
        model = command.add_mutually_exclusive_group()
        model.add_argument("--model", dest="model.path", metavar="ID|DIR", help="nano, a model, or a training workdir")
        model.add_argument("--endpoint", dest="endpoint.url", metavar="URL", help="its key is $OPENAI_API_KEY")
        command.add_argument("--endpoint-model", dest="endpoint.model", metavar="NAME")
    evaluate.add_argument("--tasks", dest="eval.tasks", metavar="SPEC[,SPEC]")
    evaluate.add_argument("--harnesses", dest="harnesses.heldout", metavar="SET", help="default: heldout18")
    evaluate.add_argument("--runs", dest="eval.runs", metavar="N", help="default: 1")
    evaluate.add_argument("--limit", dest="eval.limit", metavar="N", help="only the first N tasks")

    serve.add_argument("--port", type=int, default=8000, metavar="N", help="on 127.0.0.1; default: 8000; 0 is any")

    report = add(top, "report", results.report, configurable=False)
    report.add_argument("workdirs", nargs="+", metavar="DIR", help="a workdir, also a live one; or ATIF")
    report.add_argument(
        "--out",
        metavar="FILE",
        help=".html or .csv; default: report.html, in DIR if there is one. The CSV has the columns source, table, row, "
        "column, value, low, high and tasks. A table is a part of the page, such as harnesses, effects, or conduct for "
        "the behaviour counts. Scores run from 0 to 1. Text that looks like a formula, such as +timeouts, gets a "
        "leading apostrophe",
    )

    episodes = add(top, "episodes", results.episodes, without_config="none; with a config, DIR is read as SFT data")
    episodes.add_argument(
        "source", nargs="?", metavar="DIR|FILE", help="a workdir, ATIF, or SFT data; default: sft.data"
    )
    action = episodes.add_mutually_exclusive_group()
    action.add_argument("--show", nargs="?", const="", metavar="ID", help="print this one, or the first that matches")
    action.add_argument("--atif", metavar="OUT", help="write each that matches as ATIF, into a new or empty folder")
    episodes.add_argument("--eval", action="store_true", help="a training run's held-out episodes")
    episodes.add_argument("--step", default="", metavar="N|A..B|last")
    episodes.add_argument("--task", default="", metavar="NAME[,NAME]", help="a task or a task set; * matches any text")
    episodes.add_argument("--harness", default="", metavar="NAME[,NAME]", help="* matches any text")
    episodes.add_argument("--status", default="", metavar="NAME[,NAME]", help="such as token_limit, or unscored")
    episodes.add_argument("--reward", default="", metavar="X|A..B", help="such as 0, 0.5.. or ..0.5")

    export = add(top, "export", commands.export, configurable=False)
    export.add_argument("workdir", metavar="WORKDIR")
    export.add_argument("out", metavar="OUT")
    export.add_argument("--step", type=int, metavar="N", help="default: the last")
    export.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="default: float32, because bfloat16 would round away most of a short run's change",
    )

    plan = add(top, "plan", commands.plan)
    plan.add_argument(
        "--topology", required=True, metavar="NAME", help="v5p-N, v6e-N, a100-N (80 GB), h100-N, h200-N or b200-N"
    )
    plan.add_argument(
        "--json",
        action="store_true",
        help="give fits, bytes_per_chip, hbm_bytes (the chip's limit), hardware, total_chips, chips (those that "
        "train), checkpoints, chip_hours, suggestions and method (compiled or estimate)",
    )

    design = add(top, "design", commands.design)
    which = design.add_mutually_exclusive_group()
    which.add_argument("--harnesses", metavar="SET", help="default: harnesses.train, which is train18")
    which.add_argument(
        "--budget",
        type=int,
        metavar="N",
        help="generate up to N to train on, and a held-out set. N may be up to 256. It takes the smallest known set in "
        "which all pairs of levels occur equally often. If that exceeds N, it searches for a nearly balanced one by "
        "simulated annealing",
    )
    design.add_argument(
        "--json",
        action="store_true",
        help="give harnesses, strength, level_counts, min_pair_count, max_pair_count, missing_pairs, imbalance, the "
        "expected shares as exposure, and with a budget heldout. The strength is 2 if pairs of levels are balanced, 1 "
        "if only single levels are, and otherwise 0",
    )

    tasks = group("tasks", "Work with task suites.")
    check = add(tasks, "check", commands.check_tasks)
    check.add_argument("spec", metavar="SPEC[,SPEC]")
    check.add_argument("--json", action="store_true")

    write = add(tasks, "write", commands.write_tasks, configurable=False)
    write.add_argument("spec", metavar="SPEC", help="such as builtin:test")
    write.add_argument("out", metavar="OUT")

    harness = group("harness", "Work with harnesses.")
    show = add(harness, "show", commands.show_harness)
    show.add_argument("name", metavar="NAME", help="such as S0T1O2C0W1 or codex")

    contract = add(harness, "contract", commands.probe_contract)
    contract.add_argument("name", metavar="NAME", help="such as S0T1O2C0W1 or codex")

    install = add(harness, "install", commands.install_harness, configurable=False)
    install.add_argument("names", nargs="+", metavar="NAME", help="such as claude-code, or FILE.toml")

    add(top, "doctor", commands.doctor)
    return parser
