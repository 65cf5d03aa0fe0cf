"""Messages and progress bars, on standard error."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn

from hs_jax.core.redaction import redact

_CONSOLE = Console(stderr=True)


def say(text: str, style: str | None = None) -> None:
    """Nothing in `text` is read as markup, control characters are shown as `?`, and secrets are not shown."""
    _CONSOLE.print(printable(redact(text)), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", style="bold yellow")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def progress_bar(label: str, *after: ProgressColumn) -> Progress:
    """Shown only on a terminal, and gone when it stops."""
    columns: list[str | ProgressColumn] = [label, MofNCompleteColumn(), BarColumn(), *after]
    return Progress(*columns, console=_CONSOLE, transient=True, disable=not _CONSOLE.is_terminal)
