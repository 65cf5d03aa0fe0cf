"""Turns SIGTERM into an exception at a point where the weights and the schedule agree."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def deferred_sigterm(asked_elsewhere: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Gives a function that raises `Terminated` if a stop was asked for.

    Episodes can be run again, so a running event loop raises it by itself, which cancels them.
    """
    asked, raised, done = False, False, threading.Event()

    def stop_if_asked() -> None:
        nonlocal raised
        if asked and not raised:
            raised = True  # Only once, so that cleaning up is not interrupted.
            raise Terminated

    def on_signal(*_: object) -> None:
        nonlocal asked
        asked = True
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop().call_soon_threadsafe(stop_if_asked)

    def remind(main: int) -> None:
        while not done.wait(1):
            if asked or asked_elsewhere():
                signal.pthread_kill(main, signal.SIGTERM)

    if threading.current_thread() is not threading.main_thread():  # Only that one may handle signals.
        yield stop_if_asked
        return
    previous = signal.signal(signal.SIGTERM, on_signal)
    reminder = threading.Thread(target=remind, args=(threading.get_ident(),), name="sigterm", daemon=True)
    reminder.start()
    try:
        yield stop_if_asked
    finally:
        done.set()
        reminder.join()
        signal.signal(signal.SIGTERM, previous)
