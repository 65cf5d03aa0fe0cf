"""The Harness Scaling paper's six behaviour scores. A judge gives them, so they are model-labelled."""

import asyncio
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from hs_jax.acting.tasks.judge import Judge, Question, number_from, object_of
from hs_jax.acting.tasks.transcripts import call_as_text
from hs_jax.analysis.behaviours import average
from hs_jax.core.errors import JudgeError
from hs_jax.core.files import logs
from hs_jax.core.settings import JudgeSettings
from hs_jax.core.terminal import progress_bar, warn
from hs_jax.core.trajectory.episode import Episode
from hs_jax.core.trajectory.store import EPISODE
from hs_jax.workdir import layout
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import Cell, Labels, Result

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


def label_behaviours(results: Iterable[Result], folder: Path, judge: Judge, settings: JudgeSettings) -> dict[str, Any]:
    """Completes `behaviours.jsonl` for the scored episodes, and returns its part of the summary."""
    path, stored = folder / layout.BEHAVIOURS, Folder(folder).lines(layout.BEHAVIOURS, layout.LABELS)
    kept = [(line, row) for line, row in stored if row.judge == settings.model]  # Two judges' scales do not mix.
    logs.write_whole(path, (line for line, _ in kept))
    rows = {Cell(row.task, row.harness, row.run): row for _, row in kept}
    scored = [result.cell for result in results if result.reward is not None]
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
            rows[cell] = Labels(*cell, settings.model, {name: int(verdict[name]) for name in BEHAVIOURS})
            logs.append_line(path, layout.LABELS.line(rows[cell]))
            bar.advance(bar_task)

    async def label_all() -> None:
        await asyncio.gather(*(label_some() for _ in range(settings.concurrency)))

    with progress_bar("behaviours") as bar:
        bar_task = bar.add_task("", total=len(missing))
        asyncio.run(label_all())
    if failures:
        warn(f"The judge failed to label {len(failures)} episodes. The first: {failures[0]}")
    means = average([rows[cell] for cell in scored if cell in rows])
    return {
        "labels": "model-labelled",
        "judge": settings.model,
        "episodes": means.episodes,
        "unlabelled": len(scored) - means.episodes,
        "scores": {name: means.overall.get(name) for name in BEHAVIOURS},
        "harnesses": means.harnesses,
    }


def _episodes(folder: Path, wanted: Collection[Cell]) -> Iterator[Episode]:
    """One at a time, as they may not all fit in memory."""
    stored = Folder(folder).rows(layout.EPISODE_LOG, EPISODE) if wanted else ()
    return (episode for episode in stored if Cell(episode.task, episode.harness, episode.rollout) in wanted)


def _question(episode: Episode) -> Question:
    """Calls are shown as the model wrote them. The reward is not shown, lest it colour the labels."""
    tools = next((call.tools for call in episode.calls if call.tools), ())
    evidence = [("The tools", json.dumps([vars(tool) for tool in tools], ensure_ascii=False))]
    for message in episode.messages:
        calls = [f"Call: {call_as_text(call.name, call.arguments)}" for call in message.tool_calls]
        evidence.append((message.role, "\n".join([message.content, *calls]).strip()))
    return Question(_INSTRUCTIONS, (*evidence, ("How it ended", str(episode.status))), _SCHEMA)
