"""For the launch scripts: exits 2 for a mistake in the command line of `hs-jax train` or `sft`. Imports no JAX."""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence

from hs_jax.acting.sglang.sizing import chips_to_launch
from hs_jax.cli.main import split_overrides
from hs_jax.core.config import changed, load_config, settings_of
from hs_jax.core.errors import UserError
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say, warn
from hs_jax.jobs.launching.check import Checker, excuse_for
from hs_jax.jobs.launching.config import launch_settings
from hs_jax.jobs.launching.paths import absolute_in_the_checkout, only_on_the_vms
from hs_jax.jobs.setup.resume import is_complete

_NEVER_CHECKED = (
    "the sandbox, agents, a judge, weights, the mesh and the workdir. For the mesh and memory, run `hs-jax plan`"
)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["train", "sft"])
    parser.add_argument("--config")
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--change", action="store_true")
    parser.add_argument("--copied", action="store_true", help="the run takes place on VMs, in a copy of this folder")
    parser.add_argument("--with-servers", action="store_true", help="the launcher starts those of sglang.chips")
    try:
        words, overrides = split_overrides(argv)
        checker = _checked(parser.parse_args(words), overrides)
    except UserError as error:
        say(f"hs-jax: {error}")
        return 2
    say(f"Checked the keys, and loaded {', '.join(checker.checked)}." if checker.checked else "Checked the keys.")
    for path in dict.fromkeys(checker.outside):
        if path not in overrides.values():  # The launcher has said so.
            say(f"{path} is not copied: the workers need it at the same path.")
    for path, relative in absolute_in_the_checkout(overrides.values() if checker.is_copied else []).items():
        warn(f"The workers will not find {path}, since their copy of the checkout lies elsewhere. Write {relative}.")
    for line in checker.unchecked:
        warn(f"NOT checked: {line.rstrip('.')}.")
    say(f"Left for the run to check: {_NEVER_CHECKED}.")
    return 0


def _checked(arguments: argparse.Namespace, overrides: Mapping[str, str]) -> Checker:
    with contextlib.ExitStack() as stack:
        source = arguments.config or arguments.workdir
        is_needed = arguments.config or not is_complete(arguments.command, None, overrides)
        is_elsewhere = is_needed and arguments.copied and only_on_the_vms([source])
        workdir = arguments.workdir
        reason = f"{source} is not on this machine" if is_elsewhere else ""
        if not reason:
            try:
                found = launch_settings(arguments.command, arguments.config, overrides, arguments.workdir)
                settings, workdir = stack.enter_context(found)
            except UserError as error:
                if not (reason := excuse_for(error)):
                    raise
        if reason:
            settings = settings_of(load_config("base", overrides))
        checker = Checker(_with_servers(settings, arguments.with_servers), arguments.copied, is_whole=not reason)
        if reason:
            checker.unchecked.append(f"all but the command line, since {reason}")
        checker.check(arguments.command, workdir)
    return checker


def _with_servers(settings: Settings, are_started: bool) -> Settings:
    """As the trainer will see them."""
    return changed(settings, {"sglang.servers": "URL"}) if are_started and chips_to_launch(settings) else settings


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
