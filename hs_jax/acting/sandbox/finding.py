"""One line of `hs-jax doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    fix: str = ""  # Empty if all is well.
    required: bool = True
