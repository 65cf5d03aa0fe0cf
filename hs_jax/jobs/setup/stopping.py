"""A job that ends early, for whatever reason, says what it has saved."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from hs_jax.core.errors import UserError
from hs_jax.core.terminal import say


@contextlib.contextmanager
def telling_what_is_saved(saved: Callable[[], str]) -> Iterator[None]:
    """`saved` is asked once all that is inside has closed, so it can look at the files."""
    try:
        with _sigterm_as_ctrl_c():
            yield
    except BaseException:
        with contextlib.suppress(OSError, UserError):  # A lost disk, bucket or terminal must not hide the cause.
            say(f"Stopped. {saved()}")
        raise


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Or the process would end without a word. Its exit status stays that of SIGTERM."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    terminated = False

    def interrupt(_number: int, frame: FrameType | None) -> None:
        nonlocal terminated
        terminated = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one does not wait.
        handler = signal.getsignal(signal.SIGINT)  # An event loop has its own, and a shell's background job none.
        ctrl_c = handler if callable(handler) else signal.default_int_handler
        try:
            asyncio.get_running_loop().call_soon_threadsafe(ctrl_c, signal.SIGINT, frame)  # Not inside an episode.
        except RuntimeError:
            raise KeyboardInterrupt from None

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if not terminated:
            raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if terminated:
        raise SystemExit(128 + signal.SIGTERM)
