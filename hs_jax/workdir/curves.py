"""What TensorBoard and W&B get of a step's row. Users name scores, task sets and tools, in any way and number."""

import re
from collections.abc import Mapping
from typing import Any

MAX_CURVES = 50  # Under one heading, in a whole run.
_NAMED_BY_USERS, _NOT_DRAWN = ("scores", "task_sets", "tools"), ("scores_max",)


class Curves:
    def __init__(self) -> None:
        self._tags: dict[str, dict[str, str]] = {}  # Under each heading, the tag of each name.
        self.crowded = ""  # The first heading under which a name found no room.

    def of(self, row: Mapping[str, Any], path: str = "") -> dict[str, Any]:
        """A name keeps the tag that it got first, so earlier rows must have passed through here."""
        drawn = {key: value for key, value in row.items() if key not in _NOT_DRAWN}
        return drawn | {key: self._tagged(row[key], path + key) for key in _NAMED_BY_USERS if key in row}

    def _tagged(self, named: Mapping[str, Any], heading: str) -> dict[str, Any]:
        tags = self._tags.setdefault(heading, {})
        for name in named:
            if name not in tags and len(tags) < MAX_CURVES:
                tag = re.sub(r"[^\w-]", "_", name)  # Trackers nest at a slash or a dot, and drop other signs.
                while not tag or tag in tags.values():
                    tag += "_"
                tags[name] = tag
        if named.keys() - tags.keys():
            self.crowded = self.crowded or heading
        return {
            tags[name]: self.of(value, f"{heading}/{tags[name]}/") if isinstance(value, Mapping) else value
            for name, value in named.items()
            if name in tags
        }
