"""A task's `env` tables. A value such as `${NAME}` or `${NAME:-default}` asks for a variable of the host."""

import os
import re
from collections.abc import Collection, Mapping

from hs_jax.core.settings import split_list

_REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}", re.DOTALL)


class HostVariables:
    """To a task, a variable that `tasks.variables` does not name is not set."""

    def __init__(self, allowed: str) -> None:
        self._allowed: Collection[str] = split_list(allowed)
        self.lacking: list[str] = []

    def fill_in(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._value(text) for name, text in variables.items()}

    def _value(self, text: str) -> str:
        if not (match := _REFERENCE.fullmatch(text)):
            return text
        name, default = match.groups()
        value = os.environ.get(name, default) if name in self._allowed else default
        if value is None and name not in self.lacking:
            self.lacking.append(name)
        return value or ""
