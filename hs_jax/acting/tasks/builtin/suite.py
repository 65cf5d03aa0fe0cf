"""`builtin:train` and `builtin:test`. A prompt's hash decides its split, so the two never share a task."""

import itertools
import re
from random import Random

from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.builtin.families import FAMILIES
from hs_jax.acting.tasks.checker import CheckerGrader
from hs_jax.acting.tasks.fields import WORKSPACE
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.protocols import File, Task
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import TaskSettings

LEVELS = ("easy", "medium", "hard")
MAX_SIZE = 1_000_000
_SIZES = {"train": 2400, "test": 48}
_TEST_ONE_IN = 5

_CHECKER = '''\
"""Run as `check.py WORKSPACE`. Prints a JSON object of scores, whose mean is the reward."""
import os
import sys

TARGET = {target!r}
EXPECTED = {expected!r}

path = os.path.join(sys.argv[1], TARGET)
lines = []
if os.path.isfile(path):
    with open(path, errors="replace") as file:
        lines = [line.strip() for line in file.read(100_000).strip().splitlines()]
print('{{"correct": %d}}' % (lines == EXPECTED))
'''


class BuiltinSuite(TaskSuite):
    """`argument` is a split, then any of: families, levels, `size=N`, `seed=N`, joined by colons."""

    needs_extras = False

    def __init__(self, argument: str, settings: TaskSettings) -> None:
        self._split, *options = argument.split(":")
        if self._split not in _SIZES:
            raise UserError(f"builtin:{argument}: the split must be train or test, as in builtin:train.")
        numbers = {"size": _SIZES[self._split], "seed": 0}
        for option in options:
            if match := re.fullmatch(r"(size|seed)=([0-9]{1,18})", option):
                numbers[match[1]] = int(match[2])
            elif option not in (known := [*FAMILIES, *LEVELS]):
                raise UserError(
                    f"builtin:{argument}: {option!r} is unknown.{did_you_mean(option, known)} "
                    f"Choose from {', '.join(known)}, size=N and seed=N."
                )
        if numbers["size"] > MAX_SIZE:
            raise UserError(f"builtin:{argument}: the size can be at most {MAX_SIZE}.")
        self.name = f"builtin-{self._split}" + (f"-{numbers['seed']}" if numbers["seed"] else "")
        self._size, self._seed = numbers["size"], numbers["seed"]
        self._families = [name for name in FAMILIES if name in options] or list(FAMILIES)
        self._levels = [name for name in LEVELS if name in options] or list(LEVELS)
        # -I -S only saves time: the checker needs nothing but the standard library.
        command = f"python3 -I -S {WORKSPACE}/reward/check.py {WORKSPACE}"
        self._grader = CheckerGrader(command, "wrapper", settings.grader_seconds)

    def ids(self) -> list[str]:
        """Families and levels take turns, so the first N tasks are balanced too."""
        ids = (
            f"{family}-{level}-{number:05d}"
            for number in itertools.count()
            for level in self._levels
            for family in self._families
        )
        return list(itertools.islice(ids, self._size))

    def load(self, task_id: str, backstage: Backstage | None = None) -> Task:
        family, level, _ = task_id.split("-")
        random = Random(derive_seed(self._seed, self._split, task_id))
        puzzle = FAMILIES[family](random, LEVELS.index(level))
        while (derive_seed(puzzle.prompt) % _TEST_ONE_IN == 0) != (self._split == "test"):
            puzzle = FAMILIES[family](random, LEVELS.index(level))
        checker = _CHECKER.format(target=puzzle.target, expected=puzzle.expected.splitlines())
        return Task(
            id=task_id,
            prompt=puzzle.prompt,
            grader=self._grader,
            files=tuple(File(path, text.encode()) for path, text in sorted(puzzle.files.items())),
            grader_files=(File("reward/check.py", checker.encode()),),
            solution=(File("solve.sh", f"{puzzle.solution}\n".encode()),),
            workspace=WORKSPACE,
            metadata={"category": family, "level": level, "grading_type": "automated"},
        )
