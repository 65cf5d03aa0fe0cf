"""An evaluation on disk. The episodes are the record; `results.jsonl` is their index, rebuilt on opening."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hs_jax.core.files import logs
from hs_jax.core.trajectory import store
from hs_jax.core.trajectory.episode import Episode, Status

FORMAT_VERSION = 1


class Cell(NamedTuple):
    task: str
    harness: str
    run: int


class Result(NamedTuple):
    task: str
    harness: str
    run: int
    status: str
    reward: float | None


def episode_log(folder: Path) -> Path:
    return folder / "episodes" / store.EPISODE_LOG


def cell_of(episode: Mapping[str, Any]) -> Cell:
    """Of a row of the episode log."""
    return Cell(episode["task"], episode["harness"], episode["rollout"])


def is_worth_retrying(outcome: Result | Episode) -> bool:
    return outcome.reward is None and outcome.status != Status.PROMPT_TOO_LONG


class ResultLog:
    def __init__(self, folder: Path, wanted: Collection[Cell]) -> None:
        """Drops the failed episodes among `wanted`, so that they are tried again."""
        self.results: dict[Cell, Result] = {}
        self.failed_before: set[Cell] = set()
        self._episodes, self._index = episode_log(folder), folder / "results.jsonl"
        logs.mend_log(self._episodes)
        to_run = set(wanted)
        for _, row in logs.whole_lines(self._episodes):
            store.check_version(row, store.FORMAT_VERSION, str(self._episodes))
            if row["reward"] is None and cell_of(row) in to_run:
                self.failed_before.add(cell_of(row))
            else:
                self.results[cell_of(row)] = Result(*cell_of(row), row["status"], row["reward"])
        if self.failed_before:  # Only then, since it takes room for a second copy.
            rows = logs.whole_lines(self._episodes)
            logs.write_whole(self._episodes, (line for line, row in rows if cell_of(row) in self.results))
        logs.write_whole(self._index, map(_result_line, self.results.values()))

    def add(self, episode: Episode) -> None:
        result = Result(episode.task, episode.harness, episode.rollout, str(episode.status), episode.reward)
        self.results[Cell(*result[:3])] = result
        logs.append_line(self._episodes, store.episode_line(episode))
        logs.append_line(self._index, _result_line(result))


def read_results(folder: Path) -> dict[Cell, Result]:
    results = {}
    for _, row in logs.whole_lines(folder / "results.jsonl"):
        store.check_version(row, FORMAT_VERSION, str(folder / "results.jsonl"))
        results[Cell(*map(row.get, Cell._fields))] = Result(*map(row.get, Result._fields))
    return results


def _result_line(result: Result) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **result._asdict()}) + "\n"
