"""One item of a list of tasks: where they lie, and the options after it, as in `math.csv@weight=3@grader=f.py:g`."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import PurePath

from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import user_path

_OPTION = re.compile(r"@(\w+)=")
_NAMES = ("weight", "grader", "tools", "user", "prompt")


@dataclass(frozen=True)
class TaskSet:
    location: str
    weight: float | None = None
    grader: str = ""
    tools: tuple[str, ...] = ()
    user: str = ""
    prompt: str = ""  # The column.

    @property
    def options(self) -> dict[str, str]:
        """Those that are given, for a fingerprint. A plugin's file may move."""
        plugins = {"grader": [self.grader], "tools": self.tools, "user": [self.user]}
        names = {option: ",".join(PurePath(name).name for name in given) for option, given in plugins.items()}
        options = {"weight": str(self.weight or ""), "prompt": self.prompt, **names}
        return {option: text for option, text in options.items() if text}


def parse_task_set(spec: str) -> TaskSet:
    location, *words = [spec] if os.path.exists(user_path(spec)) else _OPTION.split(spec)  # noqa: PTH110
    pairs = list(zip(words[::2], words[1::2], strict=True))
    for name, value in pairs:
        if name not in _NAMES:
            hint = did_you_mean(name, _NAMES) or f" The options are {', '.join(_NAMES)}."
            raise UserError(f"{spec}: no option is named {name}.{hint}")
        if not value or (name != "tools" and words[::2].count(name) > 1):
            raise UserError(f"{spec}: give @{name}= one value.")
    given = dict(pairs)
    weight = _weight(given["weight"], spec) if "weight" in given else None
    tools = tuple(value for name, value in pairs if name == "tools")
    return TaskSet(location, weight, given.get("grader", ""), tools, given.get("user", ""), given.get("prompt", ""))


def _weight(text: str, spec: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"{spec}: a weight is a number above 0.")
