"""An evaluation on disk. The episodes are the record; `results.jsonl` is their index, rebuilt on opening."""

from collections.abc import Collection
from pathlib import Path

from hs_jax.core.files import logs
from hs_jax.core.trajectory.episode import Episode, Status
from hs_jax.core.trajectory.store import append_episode
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import EPISODE_LOG, RESULT, RESULT_OF_EPISODE, RESULTS, Cell, Result


def is_worth_retrying(outcome: Result | Episode) -> bool:
    return outcome.reward is None and outcome.status != Status.PROMPT_TOO_LONG


class ResultLog:
    def __init__(self, folder: Path, wanted: Collection[Cell]) -> None:
        """Drops the failed episodes among `wanted`, so that they are tried again."""
        self.results: dict[Cell, Result] = {}
        self.failed_before: set[Cell] = set()
        self._episodes, self._index = folder / EPISODE_LOG, folder / RESULTS
        logs.mend_log(self._episodes)
        to_run = set(wanted)
        for result in Folder(folder).rows(EPISODE_LOG, RESULT_OF_EPISODE):
            if result.reward is None and result.cell in to_run:
                self.failed_before.add(result.cell)
            else:
                self.results[result.cell] = result
        if self.failed_before:  # Only then, since it takes room for a second copy.
            lines = Folder(folder).lines(EPISODE_LOG, RESULT_OF_EPISODE)
            logs.write_whole(self._episodes, (line for line, result in lines if result.cell in self.results))
        logs.write_whole(self._index, map(RESULT.line, self.results.values()))

    def add(self, episode: Episode) -> None:
        result = Result(episode.task, episode.harness, episode.rollout, str(episode.status), episode.reward)
        self.results[result.cell] = result
        append_episode(self._episodes, episode)
        logs.append_line(self._index, RESULT.line(result))


def read_results(folder: Path) -> dict[Cell, Result]:
    return {result.cell: result for result in Folder(folder).rows(RESULTS, RESULT)}
