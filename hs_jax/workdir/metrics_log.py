"""Writes each step's metrics to `metrics.jsonl` and to TensorBoard."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from hs_jax.core.config import flatten
from hs_jax.core.files.logs import append_line, explaining_a_full_disk, write_whole
from hs_jax.core.terminal import say
from hs_jax.workdir.curves import MAX_CURVES, Curves
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import METRICS_ROW


class MetricsLog:
    def __init__(self, path: Path, tensorboard: Path, trained_steps: int) -> None:
        """Drops the rows after `trained_steps`, a torn last line among them: those steps are run again."""
        self.rows = [row for row in Folder(path.parent).rows(path.name, METRICS_ROW) if row["step"] <= trained_steps]
        write_whole(path, map(METRICS_ROW.line, self.rows))
        self._curves = Curves()
        for row in self.rows:
            self._curves.of(row)
        self.followers: list[Callable[[Mapping[str, Any]], None]] = []
        self._path, self._tensorboard = path, tensorboard
        tensorboard.mkdir(parents=True, exist_ok=True)
        # Not SummaryWriter: a full disk ends its thread, and the run then waits for ever on its queue.
        self._events = EventsWriter(str(tensorboard / "events"))
        first = trained_steps + 1 if trained_steps else 0  # TensorBoard forgets what it has from this step on.
        self._events.write_event(Event(step=first, session_log=SessionLog(status=SessionLog.START)))

    def write(self, row: Mapping[str, Any]) -> None:
        """On disk when this returns, so a checkpoint is never ahead of the log."""
        row = finite_or_none(row)
        append_line(self._path, METRICS_ROW.line(row), durable=True)
        self.rows.append(row)
        was_crowded = self._curves.crowded
        self._write_events(self._curves.of(row))
        if self._curves.crowded and not was_crowded:
            say(f"Trackers draw the first {MAX_CURVES} names under {self._curves.crowded}. {self._path} has the rest.")

    def add(self, step: int, more: Mapping[str, Any]) -> None:
        """To the row of a step that is already written. Step 0 has only events."""
        if more:
            self.rows = [{**row, **more} if row["step"] == step else row for row in self.rows]
            write_whole(self._path, map(METRICS_ROW.line, self.rows))
            self._write_events({"step": step, **more})

    def _write_events(self, row: Mapping[str, Any]) -> None:
        with explaining_a_full_disk(self._tensorboard):
            for name, value in flatten(row, separator="/").items():
                if isinstance(value, int | float) and name != "step":
                    self._events.write_event(
                        Event(wall_time=time.time(), step=row["step"], summary=scalar(name, value))
                    )
            self._events.flush()
        for follow in self.followers:
            follow(row)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Every row was flushed, or has raised this already.
            self._events.close()


def finite_or_none(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
