"""Collects a command's output in bounded memory."""

import asyncio
import os

KEPT_BYTES = 4 << 20  # At each end.
MAX_BYTES = 256 << 20  # Past this the pipe is closed, which ends a writer that would never stop.
_CHUNK = 1 << 16


class OutputPipe:
    """Keeps the start and the end of what is written to `writer`, which the caller closes."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self.collecting = True
        self.closed = False
        os.set_blocking(self._reader, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._reader, self._read)

    def take(self) -> tuple[bytes, bool]:
        """The output so far, and whether its middle is missing.

        A background child may still hold the pipe. What it writes later is read and dropped.
        """
        for _ in range(32):  # More than a pipe can hold.
            if self.closed or not self._read():
                break
        output = bytes(self._head + self._tail)
        self.collecting, self._head, self._tail = False, bytearray(), bytearray()
        return output, len(output) < self._total

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._reader)
            os.close(self._reader)

    def _read(self) -> bool:
        try:
            data = os.read(self._reader, _CHUNK)
        except BlockingIOError:
            return False
        self._total += len(data)
        if self.collecting:
            room = KEPT_BYTES - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            del self._tail[:-KEPT_BYTES]
        if not data or self._total > MAX_BYTES:
            self.close()
        return bool(data)
