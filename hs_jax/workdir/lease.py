"""A lock in a bucket, which expires when its holder stops renewing it.

Every write names the generation that it replaces, so of two contenders one wins. Only the bucket's clock is read.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from datetime import datetime

from hs_jax.core.errors import UserError
from hs_jax.core.files.bucket import BucketPath, OvertakenError, writer_of
from hs_jax.core.terminal import say

EXPIRY_SECONDS = 120
RENEW_SECONDS = 15.0
POLL_SECONDS = 3.0


class Lease:
    def __init__(self, folder: BucketPath) -> None:
        self.holder = f"process {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:12]})"
        self._folder, self._object = folder, folder / ".lock"
        self._generation = 0
        self._mutex = threading.Lock()

    def take(self) -> None:
        """A dead holder looks like a live one until the lease is renewed or expires, so this waits for either."""
        first = found = self._object.stat()
        if first and (left := self._seconds_left(first.updated)) > 0:
            say(f"{self._folder} is locked by {writer_of(first)}. Waiting up to {left:.0f} s to see if that is dead.")
            while found and found.generation == first.generation and self._seconds_left(found.updated) > 0:
                time.sleep(POLL_SECONDS)
                found = self._object.stat()
        try:
            # With the generation first seen, this fails if anyone has renewed or taken the lease since.
            self._generation = self._object.write(b"", self.holder, first.generation if found else 0).generation
        except OvertakenError as error:
            other = f": {writer_of(found)}" if (found := self._object.stat()) else ""
            raise UserError(
                f"Another run is using {self._folder}{other}. Stop it, or choose another --workdir."
            ) from error

    def renew(self) -> None:
        """If this returns, nobody has held the lease since `take`, and nobody can for `EXPIRY_SECONDS`."""
        with self._mutex:
            try:
                self._generation = self._object.write(b"", self.holder, self._generation).generation
            except OvertakenError as error:
                raise OvertakenError(
                    f"This run has lost its lock on {self._folder} and has stopped. Unless another run has taken "
                    "over, run again to resume."
                ) from error

    def release(self) -> None:
        with self._mutex, contextlib.suppress(UserError):  # It expires anyway, or is another's by now.
            self._object.remove(self._generation)

    def _seconds_left(self, renewed: datetime) -> float:
        probe = self._folder / ".clock"
        now = probe.write(b"", self.holder).updated
        probe.remove()
        return EXPIRY_SECONDS - (now - renewed).total_seconds()
