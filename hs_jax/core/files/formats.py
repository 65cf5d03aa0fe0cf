"""Each kind of stored record has a format version of its own, so one can gain a field while the others stay.

A release reads its own version and all earlier ones: a new field needs a default. It refuses a later version, whose
fields it would drop.
"""

import json
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import pydantic

from hs_jax.core.errors import UserError, validated

VERSIONS = {
    "behaviours": 1,
    "best": 1,
    "checkpoint": 1,
    "episode": 5,
    "metrics": 1,
    "result": 1,
    "run": 2,
    "sandbox": 1,
    "study": 1,
    "study run": 1,
    "summary": 1,
    "tasks": 1,
    "verdict": 1,
}
LOADS_MORE = "+"  # Ends the digest of a task of which the first release loaded less.

T = TypeVar("T")


class NewerFormatError(UserError):
    pass


def stamped(kind: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": VERSIONS[kind], **fields}


def check_version(kind: str, record: object, where: str) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{where} has no format_version, so hs-jax did not write it.")
    if version > VERSIONS[kind]:
        raise NewerFormatError(
            f"{where} has format {version}, and this hs-jax reads up to {VERSIONS[kind]}. Upgrade it."
        )


class Format(Generic[T]):
    """Records of one kind, as values of one type."""

    def __init__(self, kind: str, value_type: Any) -> None:
        self._kind, self._adapter = kind, pydantic.TypeAdapter[T](value_type)

    def dump(self, value: T, **more: Any) -> dict[str, Any]:
        return stamped(self._kind, more | self._adapter.dump_python(value))

    def line(self, value: T) -> str:
        return json.dumps(self.dump(value)) + "\n"

    def parse(self, record: object, where: str) -> T:
        check_version(self._kind, record, where)
        return validated(self._adapter.validate_python, record, f"{where} is no valid {self._kind} record.")
