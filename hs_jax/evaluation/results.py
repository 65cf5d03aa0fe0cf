"""An evaluation on disk. The episodes are the record; `results.jsonl` is their index, rebuilt on opening."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from hs_jax.trajectory import store
from hs_jax.trajectory.episode import Episode, Status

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


def is_worth_retrying(outcome: Result | Episode) -> bool:
    return outcome.reward is None and outcome.status != Status.PROMPT_TOO_LONG


class ResultLog:
    def __init__(self, folder: Path, wanted: Collection[Cell]) -> None:
        """Drops the failed episodes among `wanted`, so that they are tried again."""
        self.results: dict[Cell, Result] = {}
        self.failed_before: set[Cell] = set()
        self._episodes, self._index = folder / "episodes" / "episodes.jsonl", folder / "results.jsonl"
        store.write_whole(self._episodes, self._kept_lines(set(wanted)))
        store.write_whole(self._index, map(_result_line, self.results.values()))

    def add(self, episode: Episode) -> None:
        result = Result(episode.task, episode.harness, episode.rollout, str(episode.status), episode.reward)
        self.results[Cell(*result[:3])] = result
        for path, line in ((self._episodes, store.episode_line(episode)), (self._index, _result_line(result))):
            with path.open("a", encoding="utf-8") as file:
                file.write(line)

    def _kept_lines(self, wanted: Collection[Cell]) -> Iterator[str]:
        for line, row in store.whole_lines(self._episodes):
            store.check_version(row, store.FORMAT_VERSION, str(self._episodes))
            cell = Cell(row["task"], row["harness"], row["rollout"])
            if row["reward"] is not None or cell not in wanted:
                self.results[cell] = Result(*cell, row["status"], row["reward"])
                yield line
            else:
                self.failed_before.add(cell)


def read_results(folder: Path) -> dict[Cell, Result]:
    results = {}
    for _, row in store.whole_lines(folder / "results.jsonl"):
        store.check_version(row, FORMAT_VERSION, str(folder / "results.jsonl"))
        results[Cell(*map(row.get, Cell._fields))] = Result(*map(row.get, Result._fields))
    return results


def _result_line(result: Result) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **result._asdict()}) + "\n"
