"""MiniWoB++ (Liu et al., arXiv 1802.08802), from the pages in Farama's package. A task is a page and a seed."""

import importlib.metadata
import importlib.util
import itertools
import re
from pathlib import Path

from hs_jax.acting.browser.site import Page
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.suite import TaskSuite
from hs_jax.acting.tasks.web.suite import page_task
from hs_jax.core.errors import UserError, did_you_mean
from hs_jax.core.files.text import files_under
from hs_jax.core.protocols import Task
from hs_jax.core.settings import Settings

MAX_SIZE = 1_000_000
_SIZES, _FIRST_SEEDS = {"train": 1000, "test": 50}, {"train": 0, "test": MAX_SIZE}
_WIDTH, _HEIGHT = 160, 210
# The page's own limit is ten seconds. Its panel of rewards lies beside the task, and would be scrolled into view.
_BEGIN = """
core.EPISODE_MAX_TIME = 2 ** 30;
document.querySelectorAll("#reward-display, #click-canvas").forEach((panel) => (panel.style.display = "none"));
document.documentElement.style.scrollbarWidth = "none";
Math.seedrandom({seed});
core.setDataMode("{split}");
core.startEpisodeReal();
((said) => said.utterance ?? said)(core.getUtterance());
"""
# A mistake earns the page's -1, and doing nothing its 0. Trained on as they are, those would teach to do nothing.
_CHECK = "({ reward: Math.max(WOB_RAW_REWARD_GLOBAL, 0), raw: WOB_RAW_REWARD_GLOBAL })"


class MiniWob(TaskSuite):
    """`argument` is names of pages, or `all`, and any of `test` and `size=N`, joined by colons."""

    needs_extras = False

    def __init__(self, argument: str) -> None:
        if not ((found := importlib.util.find_spec("miniwob")) and found.origin):
            raise UserError("MiniWoB++ is not installed. Run pip install '.[miniwob]' in a clone of hs_jax.")
        root, words = Path(found.origin).with_name("html"), argument.split(":")
        self._files = {path.relative_to(root).as_posix(): path for path in files_under(root)}
        self._version = importlib.metadata.version("miniwob")
        known = sorted(path.stem for path in root.glob("miniwob/*.html"))
        self._split = "test" if "test" in words else "train"
        self.name, self._size = f"miniwob-{self._split}", _SIZES[self._split]
        self._pages = known if "all" in words else [word for word in dict.fromkeys(words) if word in known]
        for word in words:
            if match := re.fullmatch(r"size=([1-9][0-9]{0,5})", word):
                self._size = int(match[1])
            elif word not in (*known, *_SIZES, "all") or not self._pages:
                raise UserError(
                    f"miniwob:{argument}: {word!r} names no page in {root / 'miniwob'}.{did_you_mean(word, known)} "
                    f"Write pages or all, and then test or size=N, below {MAX_SIZE}, as in miniwob:click-button:test."
                )

    def ids(self) -> list[str]:
        """The pages take turns, so the first N tasks are balanced too. Each page has at least one."""
        ids = (f"{page}-{seed}" for seed in itertools.count(_FIRST_SEEDS[self._split]) for page in self._pages)
        return list(itertools.islice(ids, max(self._size, len(self._pages))))

    def load(self, task_id: str, backstage: Backstage) -> Task:
        name, _, seed = task_id.rpartition("-")
        page = Page(
            files=self._files,
            start=f"miniwob/{name}.html",
            width=_WIDTH,
            height=_HEIGHT,
            seed=int(seed),
            instruction=_BEGIN.format(seed=seed, split=self._split),
            ended="WOB_DONE_GLOBAL",
            check=_CHECK,
        )
        metadata = {"category": name, "miniwob": self._version}
        return page_task(task_id, "The page gives the instruction.", page, backstage, metadata)

    def deviations(self, settings: Settings) -> list[str]:
        return ["The page's time limit and its discount for time are off, and a negative reward counts as 0."]
