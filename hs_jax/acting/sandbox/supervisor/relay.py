"""The sandbox's end of the connections that reach the host."""

import _socket
import os
import select

from hs_jax.acting.sandbox.supervisor.wire import (
    ANSWER,
    CHUNK,
    CLOSE,
    DATA,
    MAX_UNREAD_BYTES,
    OPEN,
    frame,
    read_some,
    write_some,
)


class Relay:
    """Carries the connections that are made to a port of the sandbox to the host, and back."""

    def __init__(self, outbox: bytearray) -> None:
        self.outbox = outbox
        self.listeners: "dict[int, _socket.socket]" = {}  # By request number.
        self.connections: "dict[int, tuple[int, bytearray]]" = {}  # The descriptor, and what it has yet to read.
        self.closing: "set[int]" = set()
        self.count = 0

    def listen(self, number: int, port: int) -> None:
        listener = _socket.socket()
        try:
            listener.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)  # Else a short message may wait 40 ms.
            listener.bind(("127.0.0.1", port))
            listener.listen(128)
        except OSError:
            listener.close()
            self.outbox += frame(ANSWER, number)
            return
        listener.setblocking(False)
        self.listeners[number] = listener
        self.outbox += frame(ANSWER, number, b"%d" % listener.getsockname()[1])

    def interests(self) -> "list[tuple[int, int]]":
        reading = select.POLLIN if len(self.outbox) < 16 * CHUNK else 0  # Clients wait for a host that is behind.
        wanted = [(listener.fileno(), reading) for listener in self.listeners.values()]
        wanted += [(file, reading | (select.POLLOUT if unread else 0)) for file, unread in self.connections.values()]
        return wanted

    def from_host(self, verb: int, number: int, body: bytes) -> None:
        if number in self.connections:
            self.connections[number][1].extend(body)
            if verb == CLOSE:
                self.closing.add(number)
            if sum(len(unread) for _, unread in self.connections.values()) > MAX_UNREAD_BYTES:
                self.close(number)

    def advance(self, ready: "dict[int, int]") -> None:
        for number, (file, unread) in list(self.connections.items()):
            data = read_some(file) if ready.get(file, 0) & ~select.POLLOUT else None
            if data:
                self.outbox += frame(DATA, number, data)
            if data == b"" or not write_some(file, unread) or (number in self.closing and not unread):
                self.close(number)
        for number, listener in self.listeners.items():
            if listener.fileno() in ready:
                self.accept(number, listener)

    def accept(self, number: int, listener: _socket.socket) -> None:
        try:
            file, _ = listener._accept()  # type: ignore[attr-defined]
        except OSError:
            return
        os.set_blocking(file, False)
        self.count += 1
        self.connections[self.count] = file, bytearray()
        self.outbox += frame(OPEN, self.count, b"%d" % number)

    def close(self, number: int) -> None:
        os.close(self.connections.pop(number)[0])
        self.closing.discard(number)
        self.outbox += frame(CLOSE, number)
