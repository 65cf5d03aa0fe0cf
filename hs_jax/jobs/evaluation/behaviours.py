"""The Harness Scaling paper's six behaviour scores. A judge gives them, so they are model-labelled."""

import asyncio
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from hs_jax.acting.tasks.judge import Judge, Question, number_from, object_of
from hs_jax.acting.tasks.transcripts import call_as_text
from hs_jax.analysis.summary import Scores
from hs_jax.core.errors import JudgeError
from hs_jax.core.files import logs
from hs_jax.core.settings import JudgeSettings
from hs_jax.core.terminal import progress_bar, warn
from hs_jax.core.trajectory import store
from hs_jax.core.trajectory.episode import Episode
from hs_jax.workdir.results import Cell, cell_of, episode_log

FORMAT_VERSION = 1
MAX_FAILURES_IN_A_ROW = 25
BEHAVIOURS = {
    "instruction_following": "it does what the task asks, within the task's constraints",
    "interface_handling": "it picks the right tools, and calls them by the names and schemas that it was given",
    "observation_reading": "it reads results correctly, whatever they are wrapped in, and acts on them",
    "state_tracking": "it keeps track of what is done and known, also across summaries",
    "workflow_compliance": "it works in the way that its system prompt and the harness's notices ask",
    "error_recovery": "it notices a failure, finds the cause and changes course; 5 if nothing failed",
}
_INSTRUCTIONS = "\n".join(
    [
        "Rate how an agent behaved in one episode, from 1 (very poorly) to 5 (very well), in each of these respects.",
        *(f"- {name}: {meaning}." for name, meaning in BEHAVIOURS.items()),
        "The system message and the tools describe its harness, and the first user message is its task.",
    ]
)
_SCHEMA = object_of(**dict.fromkeys(BEHAVIOURS, number_from(1, 5, "integer")))

Row = dict[str, Any]


def label_behaviours(scores: Scores, folder: Path, judge: Judge, settings: JudgeSettings) -> dict[str, Any]:
    """Completes `behaviours.jsonl` for the scored episodes, and returns its part of the summary."""
    path, rows = folder / "behaviours.jsonl", dict[Cell, Row]()
    for _, row in logs.whole_lines(path):
        store.check_version(row, FORMAT_VERSION, str(path))
        if row["judge"] == settings.model:  # Two judges' scales do not mix.
            rows[Cell(row["task"], row["harness"], row["run"])] = row
    logs.write_whole(path, (f"{json.dumps(row)}\n" for row in rows.values()))
    scored = [cell for cell in scores.cells if cell in scores.results and scores.results[cell].reward is not None]
    missing = set(scored) - set(rows)
    waiting, failures, in_a_row = _episodes(folder, missing), list[JudgeError](), 0

    async def label_some() -> None:
        nonlocal in_a_row
        while in_a_row < MAX_FAILURES_IN_A_ROW and (episode := next(waiting, None)):
            try:
                verdict, in_a_row = await judge.ask(_question(episode)), 0
            except JudgeError as error:
                failures.append(error)
                in_a_row += 1
                continue
            cell = Cell(episode.task, episode.harness, episode.rollout)
            labels = {"judge": settings.model, "scores": {name: int(verdict[name]) for name in BEHAVIOURS}}
            rows[cell] = {"format_version": FORMAT_VERSION, **cell._asdict(), **labels}
            logs.append_line(path, f"{json.dumps(rows[cell])}\n")
            bar.advance(bar_task)

    async def label_all() -> None:
        await asyncio.gather(*(label_some() for _ in range(settings.concurrency)))

    with progress_bar("behaviours") as bar:
        bar_task = bar.add_task("", total=len(missing))
        asyncio.run(label_all())
    if failures:
        warn(f"The judge failed to label {len(failures)} episodes. The first: {failures[0]}")
    labelled = [rows[cell] for cell in scored if cell in rows]
    counts = {"episodes": len(labelled), "unlabelled": len(scored) - len(labelled)}
    return {"labels": "model-labelled", "judge": settings.model, **counts, **_means(labelled, scores.harnesses)}


def _means(rows: Sequence[Row], harnesses: Sequence[str]) -> dict[str, Any]:
    """As in the paper: within a harness, then across harnesses, as a share of 5."""

    def mean(of: Collection[Mapping[str, float]], scale: int) -> dict[str, float | None]:
        return {name: fmean(scores[name] for scores in of) / scale if of else None for name in BEHAVIOURS}

    groups = {name: [row["scores"] for row in rows if row["harness"] == name] for name in harnesses}
    by_harness: dict[str, Any] = {name: mean(group, 5) for name, group in groups.items() if group}
    return {"scores": mean(by_harness.values(), 1), "harnesses": by_harness}


def _episodes(folder: Path, wanted: Collection[Cell]) -> Iterator[Episode]:
    """One at a time, as they may not all fit in memory."""
    path = episode_log(folder)
    for _, row in logs.whole_lines(path) if wanted else ():
        if cell_of(row) in wanted:
            yield store.episode_from_json(row, str(path))


def _question(episode: Episode) -> Question:
    """Calls are shown as the model wrote them. The reward is not shown, lest it colour the labels."""
    tools = next((call.tools for call in episode.calls if call.tools), ())
    evidence = [("The tools", json.dumps([vars(tool) for tool in tools], ensure_ascii=False))]
    for message in episode.messages:
        calls = [f"Call: {call_as_text(call.name, call.arguments)}" for call in message.tool_calls]
        evidence.append((message.role, "\n".join([message.content, *calls]).strip()))
    return Question(_INSTRUCTIONS, (*evidence, ("How it ended", str(episode.status))), _SCHEMA)
