"""Turns SIGTERM and Ctrl-C into an exception at a point where the weights and the schedule agree."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from hs_jax.core.terminal import say


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """A Ctrl-C that has waited for such a point."""


class StopRequest:
    """Episodes can be run again, so an event loop that waits for them honours the request by itself."""

    asked: type[BaseException] | None = None
    honoured = _shielded = False

    def honour(self) -> None:
        if self.asked and not (self.honoured or self._shielded):
            self.honoured = True  # Only once, so that cleaning up is not interrupted.
            raise self.asked

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """For a save: Orbax runs an event loop too, and what that waits for cannot be run again."""
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False

    def defer_ctrl_c(self) -> None:
        """From now on there is work to keep. Only the first Ctrl-C waits."""
        if _is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self.on_signal)

    def on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.asked = self.asked or (Interrupted if number == signal.SIGINT else Terminated)
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop().call_soon_threadsafe(self.honour)


@contextlib.contextmanager
def deferred_sigterm(asked_elsewhere: Callable[[], bool]) -> Iterator[StopRequest]:
    stop, done = StopRequest(), threading.Event()

    def remind(main: int) -> None:
        told = False
        while not done.wait(1):
            if stop.asked is Interrupted and not (told or stop.honoured):
                say("Stopping once this step is safe. Another Ctrl-C stops at once, and loses it.")
                told = True
            if stop.asked or asked_elsewhere():
                signal.pthread_kill(main, signal.SIGTERM)

    if not _is_main_thread():
        yield stop
        return
    previous = signal.signal(signal.SIGTERM, stop.on_signal)
    reminder = threading.Thread(target=remind, args=(threading.get_ident(),), name="sigterm", daemon=True)
    reminder.start()
    try:
        yield stop
    finally:
        if signal.getsignal(signal.SIGINT) == stop.on_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        done.set()
        reminder.join()
        signal.signal(signal.SIGTERM, previous)
    stop.honour()  # One that came during the last checkpoint, or else a study would go on to its next run.


def _is_main_thread() -> bool:
    """Only that one may handle signals."""
    return threading.current_thread() is threading.main_thread()
