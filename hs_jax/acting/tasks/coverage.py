"""How much of each suite a score covers, and where it departs from the owners' protocol."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.acting.tasks.table import Table
from hs_jax.core.settings import Settings


def coverage(catalog: Catalog, covered: Collection[str], settings: Settings) -> dict[str, dict[str, Any]]:
    """By the name of each suite."""
    held = Counter(suite.name for suite, _ in catalog.entries.values())
    counts = Counter(catalog.entries[key][0].name for key in covered)
    suites = {}
    for name, (spec, suite) in {suite.name: (spec, suite) for spec, suite in catalog.suites.items()}.items():
        whole = suite.size or held[name]
        deviations = [f"It covers {counts[name]} tasks, and the suite has {whole}."] * (counts[name] != whole)
        deviations += _deviations(suite, catalog.sets[spec].grader or settings.tasks.grader, settings)
        suites[name] = {"tasks": counts[name], "official": not deviations, "deviations": deviations}
    return suites


def describe_suite(name: str, suite: Mapping[str, Any], score: str = "") -> list[str]:
    protocol = "by its own protocol" if suite["official"] else "NOT by the official protocol"
    return [f"{name}: {score}{suite['tasks']} task(s), {protocol}.", *(f"  {text}" for text in suite["deviations"])]


def _deviations(suite: TaskSuite, grader: str, settings: Settings) -> list[str]:
    if grader and not isinstance(suite, Table):
        return [f"{grader} replaces its graders."]
    return suite.deviations(settings) + ["This is ClawGym-Bench without its rubrics."] * (suite.name == "clawgym_eval")
