"""The episodes of `hs-jax serve`. A key's first request opens one, and its reward closes and stores it."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic
from aiohttp import web

from hs_jax.acting.chat.factory import make_budget, make_chat
from hs_jax.acting.chat.template import ChatTemplate
from hs_jax.acting.proxy.channel import Channel
from hs_jax.acting.proxy.server import key_of
from hs_jax.acting.proxy.wire import RefusalError
from hs_jax.acting.rollout.failures import UNSEEN, has_unseen_images
from hs_jax.core.files import logs
from hs_jax.core.protocols import Engine, TextEngine
from hs_jax.core.seeds import derive_seed
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import warn
from hs_jax.core.trajectory import store
from hs_jax.core.trajectory.episode import MAX_SCORE, Episode, Grade, Status
from hs_jax.core.trajectory.pruning import count_dead_leaves, main_transcript, prune
from hs_jax.workdir.folder import Folder
from hs_jax.workdir.layout import RESULT_OF_EPISODE

MAX_OPEN_EPISODES = 10_000


class _Verdict(pydantic.BaseModel, extra="forbid"):
    reward: Annotated[float, pydantic.Field(strict=True, allow_inf_nan=False, ge=-MAX_SCORE, le=MAX_SCORE)]
    task: str = ""
    harness: str = "served"


class _Open(NamedTuple):
    channel: Channel
    seed: int
    since: float


class Recorder:
    def __init__(
        self,
        engine: Engine | TextEngine,
        template: ChatTemplate | None,
        settings: Settings,
        folder: Path,
        on_stored: Callable[[Episode], None],
    ) -> None:
        self._engine, self._template, self._settings, self._on_stored = engine, template, settings, on_stored
        self._file = folder / store.EPISODE_LOG
        logs.mend_log(self._file)
        self._stored = self._stored_before = sum(1 for _ in Folder(folder).rows(store.EPISODE_LOG, RESULT_OF_EPISODE))
        self._warn_once = functools.cache(warn)
        self._openings = itertools.count()
        self._open: dict[str, _Open] = {}

    def channel_of(self, key: str) -> Channel:
        if not key:
            raise RefusalError(401, "Give an API key. Any will do: requests with the same key are one episode.")
        if key not in self._open:
            if len(self._open) >= MAX_OPEN_EPISODES:
                raise RefusalError(400, f"{MAX_OPEN_EPISODES} episodes are open. Close some with POST /v1/reward.")
            seed = derive_seed(self._settings.seed, "serve", self._stored_before, next(self._openings))
            budget = make_budget(self._template, self._settings.rollout)
            budget.use_as_one_window()
            chat = make_chat(self._engine, self._template, budget, seed, group=str(seed))
            self._open[key] = _Open(Channel(chat, budget.window), seed, time.monotonic())
        return self._open[key].channel

    async def give_reward(self, request: web.Request, channel: Channel, body: Any) -> web.Response:
        verdict, key = _Verdict.model_validate(body), key_of(request)
        await channel.settle()
        if key not in self._open or self._open[key].channel is not channel or not channel.chat.calls:
            raise RefusalError(404, "No call has been made with this key since its last reward.")
        try:
            episode = self._store(key, verdict)
        except logs.DiskFullError as error:
            warn(str(error))
            raise RefusalError(507, f"{error} The episode is still open.") from error
        return web.json_response({"episode": episode.rollout, "calls": len(episode.calls), "reward": episode.reward})

    def store_the_rest(self) -> None:
        keys = [key for key, episode in self._open.items() if episode.channel.chat.calls]
        for stored, key in enumerate(keys):
            try:
                self._store(key, None)
            except logs.DiskFullError:
                warn(f"{len(keys) - stored} open episodes, which had no reward yet, are lost.")
                raise

    def _store(self, key: str, verdict: _Verdict | None) -> Episode:
        """The key is never stored: it may be a real one."""
        channel, seed, since = self._open[key]
        calls = prune(channel.chat.calls)
        episode = Episode(
            task=(verdict and verdict.task) or f"episode-{self._stored}",
            harness=verdict.harness if verdict else "served",
            step=self._settings.model.step,
            rollout=self._stored,
            seed=seed,
            status=Status.COMPLETED if verdict else Status.UNREWARDED,
            grade=Grade(verdict.reward) if verdict else None,
            seconds=round(time.monotonic() - since, 3),
            messages=tuple(main_transcript(calls)),
            calls=calls,
            dropped=count_dead_leaves(calls) > self._settings.rollout.max_dead_leaves,
        )
        store.append_episode(self._file, episode, durable=True)
        del self._open[key]
        self._stored += 1
        if has_unseen_images(episode):
            self._warn_once(UNSEEN)
        self._on_stored(episode)
        return episode
