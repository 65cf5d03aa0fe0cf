"""Turns SIGTERM into an exception at a point where the weights and the schedule agree."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class StopRequest:
    asked = _raised = False

    def honour(self) -> None:
        if self.asked and not self._raised:
            self._raised = True  # Only once, so that cleaning up is not interrupted.
            raise Terminated


@contextlib.contextmanager
def deferred_sigterm(asked_elsewhere: Callable[[], bool]) -> Iterator[StopRequest]:
    """Episodes can be run again, so an event loop that waits for them honours the request by itself."""
    stop, done = StopRequest(), threading.Event()

    def on_signal(*_: object) -> None:
        stop.asked = True
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop().call_soon_threadsafe(stop.honour)

    def remind(main: int) -> None:
        while not done.wait(1):
            if stop.asked or asked_elsewhere():
                signal.pthread_kill(main, signal.SIGTERM)

    if threading.current_thread() is not threading.main_thread():  # Only that one may handle signals.
        yield stop
        return
    previous = signal.signal(signal.SIGTERM, on_signal)
    reminder = threading.Thread(target=remind, args=(threading.get_ident(),), name="sigterm", daemon=True)
    reminder.start()
    try:
        yield stop
    finally:
        done.set()
        reminder.join()
        signal.signal(signal.SIGTERM, previous)
