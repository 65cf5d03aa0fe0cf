"""A contract's parts, and Markdown in which what tasks, tools and agents say stays text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    HOLE = "HOLE"
    BROKEN = "PROBE FAILED"  # It should have run and did not, so it vouches for nothing.
    UNKNOWN = "not known"


@dataclass(frozen=True)
class Finding:
    probe: str
    verdict: Verdict
    detail: str  # Markdown, on one line.


@dataclass(frozen=True)
class Field:
    title: str
    paragraphs: Sequence[str]
    findings: Sequence[Finding] = ()

    def markdown(self) -> str:
        rows = [(finding.probe, finding.verdict, finding.detail) for finding in self.findings]
        probes = table(("Probe", "Verdict", "Seen"), rows) if rows else ""
        return "\n\n".join(filter(None, [f"## {self.title}", *self.paragraphs, probes]))


def code(text: str, longest: int = 300) -> str:
    """On one line, without its middle if it is long."""
    line = " ".join(text.split())
    line = line if len(line) <= longest else f"{line[: longest // 2]} ... {line[-longest // 2 :]}"
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`" if line else "nothing"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
