"""Measures cases one after another. Each is printed as it ends, and one that fails does not stop the next."""

import json
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

Figures = dict[str, Any]  # A key `failed` or `skipped` holds the reason.


class UnavailableError(Exception):
    """A peer cannot run here."""


class Case(NamedTuple):
    names: Figures
    measure: Callable[[], Figures]


def run_cases(cases: Iterable[Case], describe: Callable[[Mapping[str, Any]], str] = json.dumps) -> NoReturn:
    """Exits with status 1 if any failed."""
    any_failed = False
    for case in cases:
        try:
            figures = case.measure()
        except Exception as error:
            figures = excuse(error)
        any_failed |= "failed" in figures
        print(describe(case.names | figures), flush=True)
    sys.exit(any_failed)


def excuse(error: Exception) -> Figures:
    """What stands in place of the figures."""
    if isinstance(error, UnavailableError):
        return {"skipped": str(error)}
    traceback.print_exception(error)
    return {"failed": f"{type(error).__name__}: {str(error).strip()[:300]}"}
