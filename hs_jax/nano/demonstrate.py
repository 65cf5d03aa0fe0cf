"""Records the teacher's episodes, in real sandboxes: `python -m hs_jax.nano.demonstrate --help`."""

import argparse
from pathlib import Path
from random import Random

from hs_jax.acting.rollout.pool import LocalPool
from hs_jax.core.config import load_config, settings_of
from hs_jax.core.errors import UserError
from hs_jax.core.files import logs
from hs_jax.jobs.evaluation.collect import collect
from hs_jax.jobs.setup.preflight import prepare_arena
from hs_jax.nano.teacher import FAMILIES, WORDING, Teacher
from hs_jax.workdir.layout import EPISODE_LOG, RESULT_OF_EPISODE, Cell, RunRecord
from hs_jax.workdir.writer import Workdir


def demonstrate(folder: Path, count: int, harnesses: str = "train18", level: str = "", flawed: bool = True) -> None:
    """One episode for each of `count` training tasks, under a harness drawn from the set. It resumes."""
    settings = settings_of(load_config("base", {"harnesses.wording": WORDING, "rollout.concurrency": 8}))
    suite = ":".join(filter(None, ["builtin:train", *FAMILIES, level, f"size={count}"]))
    arena, random = prepare_arena(settings, None, "tasks.train", suite, harnesses), Random(0)
    cells = [Cell(task, random.choice(arena.harnesses), 0) for task in arena.tasks]
    workdir = Workdir(folder)
    run = RunRecord.of("demonstrate", settings, {"--count, --harnesses or --level": ascii((suite, harnesses, flawed))})
    with workdir.lock():
        workdir.check_same_run(run)
        workdir.write_record(run)
        collect(cells, arena.environment, LocalPool(Teacher(flawed)), folder, seed=0, retries=2)
        # They were stored as they finished. A fixed order makes what is built from them repeatable.
        lines = sorted(workdir.folder.lines(EPISODE_LOG, RESULT_OF_EPISODE), key=lambda pair: pair[1].task)
        logs.write_whole(folder / EPISODE_LOG, [line for line, _ in lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record scripted demonstrations without flaws, for `hs-jax sft`.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--harnesses", default="train18")
    parser.add_argument("--level", default="", choices=["easy", "medium", "hard"])
    try:
        demonstrate(**vars(parser.parse_args()), flawed=False)
    except UserError as error:
        parser.error(str(error))
