"""Loads what a config names through the run's own loaders, without a sandbox, an accelerator or weights."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hs_jax.acting.harness.factory import make_harness
from hs_jax.acting.harness.space import load_space
from hs_jax.acting.tasks.catalog import open_catalog
from hs_jax.core.config import values_of
from hs_jax.core.design.sets import parse_set
from hs_jax.core.design.space import check_codes
from hs_jax.core.errors import UserError
from hs_jax.core.files.models import read_context_tokens
from hs_jax.core.plugins import load_plugin
from hs_jax.core.settings import Settings, split_list
from hs_jax.jobs.launching.paths import only_on_the_vms, outside_the_checkout
from hs_jax.jobs.setup.credentials import refuse_credentials
from hs_jax.jobs.setup.models import with_pinned_wording
from hs_jax.jobs.setup.own_code import check_own_code
from hs_jax.jobs.training.branch import locate_start
from hs_jax.jobs.training.examples import read_examples
from hs_jax.jobs.training.prepare import longest_row
from hs_jax.jobs.training.refill import check_refill
from hs_jax.jobs.training.rules import check_rules
from hs_jax.workdir.reader import StoredRun

_PLUGINS = ("engine.plugin", "rollout.chat", "schedule.plugin", "sandbox.plugin")
_FOR_TASKS = ("tasks.grader", "tasks.user")
_FOR_HARNESSES = ("harnesses.wording", "harnesses.components", "harnesses.space", "tools.extra", "tools.search")


@dataclass
class Checker:
    """A mistake raises `UserError`. What this machine cannot judge is noted, and the rest is still checked."""

    settings: Settings
    is_copied: bool  # Whether the run takes place on VMs, in a copy of the current folder.
    is_whole: bool = True  # If not, these are overrides of a stored config that is out of reach.
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)  # Paths that were read here, and that the VMs need too.

    def check(self, command: str, workdir: str) -> None:
        settings = self.settings
        refuse_credentials(settings)
        if self.is_whole:
            check_rules(command, settings)
        if self.is_whole or settings.model.path:
            self._part("the model's config", [settings.model.path], lambda: self._model(workdir))
        if command == "train":
            self._episodes("tasks.train", "harnesses.train")
        elif self.is_whole or settings.sft.data:
            self._part("sft.data", self._values("sft.data", "sft.tools"), self._examples)
        if settings.eval.tasks:
            self._episodes("eval.tasks", "harnesses.heldout")
        elif settings.harnesses.heldout:
            self._part("harnesses.heldout", self._values("harnesses.heldout", "harnesses.space"), self._heldout_names)
        for key in _PLUGINS if command == "train" or settings.eval.tasks else ():
            if reference := values_of(settings)[key]:
                self._part(key, [reference], functools.partial(load_plugin, reference))

    def _episodes(self, tasks_key: str, harnesses_key: str) -> None:
        specs, names = self._values(tasks_key, harnesses_key)
        if self.is_whole and not split_list(specs):
            raise UserError(f"{tasks_key} is not set. Add --config.{tasks_key}=...")
        has_harnesses = self._part(
            harnesses_key, [names, *self._values(*_FOR_HARNESSES)], lambda: self._harnesses(names)
        )
        here = [spec for spec in split_list(specs) if self._is_here(tasks_key, [spec])]
        has_all = here == split_list(specs)
        specs = specs if has_all else ",".join(here)

        def load() -> str:
            (catalog := open_catalog(specs, self.settings.tasks)).fingerprint()
            if has_harnesses and self.is_whole:
                check_own_code(catalog, list(catalog.entries), parse_set(names), self.settings)
            if has_all and self.is_whole and tasks_key == "tasks.train":
                check_refill(self.settings, len(catalog.entries))
            return f"{len(catalog.entries)} tasks"

        if here:
            self._part(tasks_key, [specs, *self._values(*_FOR_TASKS)], load)

    def _model(self, workdir: str) -> None:
        try:
            model, _ = locate_start(self.settings.model, None)
        except UserError:  # A branch that has begun needs its parent no more. Only then is its bucket read.
            if self.is_copied and only_on_the_vms([workdir]):
                raise
            model, _ = locate_start(self.settings.model, StoredRun(workdir))
        with_pinned_wording(self.settings, model)
        if self.is_whole:
            longest_row(self.settings, read_context_tokens(model.folder))

    def _examples(self) -> str:
        return f"{len(read_examples(self.settings.sft).items)} examples"

    def _harnesses(self, names: str) -> None:
        for name in parse_set(names):
            make_harness(name, self.settings.harnesses, self.settings.tools)

    def _heldout_names(self) -> None:
        check_codes(parse_set(self.settings.harnesses.heldout), load_space(self.settings.harnesses.space)[0])

    def _values(self, *keys: str) -> list[str]:
        return [values_of(self.settings)[key] for key in keys]

    def _is_here(self, name: str, values: Sequence[str]) -> bool:
        elsewhere = only_on_the_vms(values) if self.is_copied else []
        self.unchecked += [f"{name}, since {path} is not on this machine" for path in elsewhere]
        return not elsewhere

    def _part(self, name: str, values: Sequence[str], load: Callable[[], object]) -> bool:
        """Whether it could be checked. `values` are those that `load` reads, and a text from it says what it found."""
        if not self._is_here(name, values):
            return False
        try:
            found = load()
        except (UserError, ModuleNotFoundError) as error:
            if not (reason := excuse_for(error)):
                raise
            self.unchecked.append(f"{name}, since {reason}")
            return False
        self.checked.append(f"{name} ({found})" if isinstance(found, str) else name)
        self.outside += outside_the_checkout(values) if self.is_copied else []
        return True


def excuse_for(error: BaseException) -> str:
    """Why `error` may be this machine's alone. Empty if it is a mistake anywhere."""
    for cause in _causes(error):
        if isinstance(cause, ModuleNotFoundError) and not str(cause.name).startswith("hs_jax"):
            return f"this Python has no module {cause.name}"
        # By name, since the Hub's client has changed its HTTP library.
        if {"ConnectionError", "TransportError"} & {kind.__name__ for kind in type(cause).__mro__}:
            return f"this machine has no connection: {error}"
    return ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
