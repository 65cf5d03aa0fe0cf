"""The host's ends of a sandbox's byte streams. Nothing here awaits, so no cancel can leave one half made."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable

from hs_jax.acting.sandbox.supervisor.wire import read_some, write_some


class Stream:
    """One end of a socket pair. `receive` is given what arrives, and no bytes once the other end has closed."""

    def __init__(self, end: socket.socket, receive: Callable[[bytes], None]) -> None:
        self._end, self._receive = end, receive
        self._loop = asyncio.get_running_loop()
        self.unsent = bytearray()
        end.setblocking(False)
        self._loop.add_reader(end, self._read)

    def send(self, data: bytes) -> None:
        if self._end.fileno() >= 0:
            self.unsent += data
            self._write()

    def close(self) -> None:
        if self._end.fileno() >= 0:
            self._loop.remove_reader(self._end)
            self._loop.remove_writer(self._end)
            self._end.close()
            self.unsent.clear()
            del self._receive  # It refers to the owner, which would otherwise wait for the cycle collector.

    def _read(self) -> None:
        if (data := read_some(self._end.fileno())) is not None:
            self._receive(data)

    def _write(self) -> None:
        if not write_some(self._end.fileno(), self.unsent):
            self.unsent.clear()  # The reader reports the end.
        if self.unsent:
            self._loop.add_writer(self._end, self._write)
        else:
            self._loop.remove_writer(self._end)


class RelayedListener(socket.socket):
    """Stands for a listening socket inside a sandbox. It has no address on the host, so nothing else can connect."""

    def __init__(self, port: int) -> None:
        ours, self._bell = socket.socketpair()
        super().__init__(fileno=ours.detach())
        self._port = port
        self._waiting: deque[socket.socket] = deque()

    def connect_one(self) -> socket.socket:
        """The client's end of a new connection, which `accept` gives the other end of."""
        self._bell.send(b".", socket.MSG_DONTWAIT)
        client, server = socket.socketpair()
        self._waiting.append(server)
        return client

    def accept(self) -> tuple[socket.socket, tuple[str, int]]:
        self.recv(1)
        if not self._waiting:
            raise ConnectionAbortedError
        return self._waiting.popleft(), ("127.0.0.1", 0)

    def listen(self, backlog: int = 0, /) -> None:
        pass

    def getsockname(self) -> tuple[str, int]:
        return "127.0.0.1", self._port

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().close()
        self._bell.close()
        super().close()
