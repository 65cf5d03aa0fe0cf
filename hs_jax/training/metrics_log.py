"""Writes each step's metrics to `metrics.jsonl` and to TensorBoard."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from hs_jax.config import flatten
from hs_jax.trajectory.store import whole_lines, write_whole

FORMAT_VERSION = 1


class MetricsLog:
    def __init__(self, path: Path, tensorboard: Path, trained_steps: int) -> None:
        """Drops the rows after `trained_steps`, a torn last line among them: those steps are run again."""
        kept = [(line, row) for line, row in whole_lines(path) if row["step"] <= trained_steps]
        write_whole(path, (line for line, _ in kept))
        self.rows: list[Mapping[str, Any]] = [row for _, row in kept]
        self.followers: list[Callable[[Mapping[str, Any]], None]] = []
        self._path = path
        self._events = SummaryWriter(str(tensorboard), purge_step=trained_steps + 1 if trained_steps else 0)

    def write(self, row: Mapping[str, Any]) -> None:
        """On disk when this returns, so a checkpoint is never ahead of the log."""
        row = finite_or_none(row)
        self.rows.append(row)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())
        self._write_events(row)

    def add(self, step: int, more: Mapping[str, Any]) -> None:
        """To the row of a step that is already written. Step 0 has only events."""
        if more:
            self.rows = [{**row, **more} if row["step"] == step else row for row in self.rows]
            write_whole(self._path, map(_line, self.rows))
            self._write_events({"step": step, **more})

    def _write_events(self, row: Mapping[str, Any]) -> None:
        for name, value in flatten(row, separator="/").items():
            if isinstance(value, int | float) and name != "step":
                self._events.add_scalar(name, value, row["step"])
        self._events.flush()
        for follow in self.followers:
            follow(row)

    def close(self) -> None:
        self._events.close()


def finite_or_none(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **row}) + "\n"
