"""The way into `hs-jax serve`."""

import asyncio
import signal
import socket

from hs_jax.acting.proxy.server import serving
from hs_jax.core.errors import UserError
from hs_jax.core.plugins import load_plugin
from hs_jax.core.settings import Settings
from hs_jax.core.terminal import say
from hs_jax.core.trajectory.episode import Episode
from hs_jax.jobs.serving.recorder import Recorder
from hs_jax.jobs.setup.policy import locate_policy, open_engine
from hs_jax.jobs.setup.precision import with_chosen_dtype
from hs_jax.workdir.layout import EPISODES, RunRecord
from hs_jax.workdir.writer import Workdir

REWARD_ROUTE = "/v1/reward"


def serve(settings: Settings, workdir: str, port: int) -> None:
    """Until SIGINT or SIGTERM. Running it again adds to the same workdir."""
    folder = Workdir(workdir)
    settings, model = locate_policy(settings, folder)
    template = model.template(settings.model) if model else None
    if settings.rollout.chat:
        load_plugin(settings.rollout.chat)
    run = RunRecord.of("serve", settings, model.fingerprints(settings.model) if model else {})
    with _bind(port) as listener, folder.lock():
        folder.check_same_run(run)
        settings = with_chosen_dtype(settings, model, folder)
        with open_engine(settings, model, folder) as engine:
            folder.write_record(run, settings.model.dtype)
            recorder = Recorder(engine, template, settings, folder.path / EPISODES, _announce)
            try:
                asyncio.run(_serve_until_stopped(listener, recorder))
            finally:
                recorder.store_the_rest()


def _bind(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise UserError(f"--port={port} cannot be used: {error}. Choose another.") from error


async def _serve_until_stopped(listener: socket.socket, recorder: Recorder) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(listener, recorder.channel_of, {REWARD_ROUTE: recorder.give_reward}):
        print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        say('Requests with the same API key are one episode. POST /v1/reward with {"reward": 1} ends and stores it.')
        await stop.wait()


def _announce(episode: Episode) -> None:
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    say(f"Stored episode {episode.rollout}: {len(episode.calls)} calls, {reward}.")
