"""Says when JAX has been compiling for a while, in lines that also reach a log file."""

import functools
import threading
import time
import traceback

import jax

from hs_jax.core.terminal import say

FIRST_SECONDS, REMIND_SECONDS = 5, 60
PAUSE_SECONDS = 30  # Without compiling. What is compiled after that is news again.
_EVENTS = "/jax/core/compile/"  # Tracing, lowering and XLA's own work. Each sends a scalar first, and a duration last.
_PARTS = {"hs_jax.learning.sampler.": "the sampler", "hs_jax.learning.update.": "the update", "hs_jax.": "the model"}


class CompileWatch:
    """It adds up the time for each part, since the sampler is many quick programs and the update a few slow ones."""

    def __init__(self) -> None:
        self._running: dict[int, list[str]] = {}  # For each thread, the part of each event that it is in.
        self._seconds: dict[str, int] = {}
        self._idle = 0

    def began(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(_EVENTS):
            parts = self._running.setdefault(threading.get_ident(), [])
            parts.append(parts[0] if parts else _calling_part())

    def ended(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(_EVENTS) and (parts := self._running.get(threading.get_ident())):
            parts.pop()

    def tick(self) -> None:
        """Once a second."""
        busy = {part for parts in list(self._running.values()) for part in parts[:1] if part}
        self._idle = 0 if busy else self._idle + 1
        if self._idle >= PAUSE_SECONDS:
            self._seconds.clear()
        for part in sorted(busy):
            seconds = self._seconds[part] = self._seconds.get(part, 0) + 1
            if seconds == FIRST_SECONDS:
                say(f"Compiling {part}. This can take minutes.")
            elif seconds % REMIND_SECONDS == 0:
                say(f"Still compiling {part}, after {seconds // 60} min.")


@functools.cache
def announce_long_compiles() -> None:
    """From now on, in this process."""
    watch = CompileWatch()
    jax.monitoring.register_scalar_listener(watch.began)
    jax.monitoring.register_event_duration_secs_listener(watch.ended)

    def keep_time() -> None:
        while True:
            time.sleep(1)
            watch.tick()

    threading.Thread(target=keep_time, name="compiles", daemon=True).start()


def _calling_part() -> str:
    """Empty for the programs of a user who has imported us."""
    callers = {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None)} - {__name__}
    return next((part for prefix, part in _PARTS.items() if any(name.startswith(prefix) for name in callers)), "")
