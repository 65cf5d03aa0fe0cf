"""The frames that the host and the supervisor exchange.

They go over standard input and output, which is all that crosses into a container engine's virtual machine.
"""

import os
import struct

KEPT_BYTES = 4 << 20  # At each end of an output.
MAX_UNREAD_BYTES = 32 << 20  # Of all relayed connections, in each direction.
CHUNK = 1 << 16

# The verbs of frames. Those of the host, those of the supervisor, and those that both use for a connection.
INPUT, RUN, KILL, STOP, LISTEN, ANSWER, LIMIT, OPEN, DATA, CLOSE = range(10)
HEADER = struct.Struct("!BII")  # The verb, the number of a request or connection, and the length of the body.
EXIT = struct.Struct("!i?I")  # The code, whether output is clipped, and the length of stdout. Both outputs follow.


def frame(verb: int, number: int, body: bytes = b"") -> bytes:
    return HEADER.pack(verb, number, len(body)) + body


def take_frame(received: bytearray) -> "tuple[int, int, bytes] | None":
    """Removes and returns the first frame, if it is complete."""
    if len(received) < HEADER.size:
        return None
    verb, number, length = HEADER.unpack_from(received)
    if length > 4 * KEPT_BYTES + EXIT.size:
        raise ValueError("That is not a frame.")
    if len(received) < HEADER.size + length:
        return None
    body = bytes(received[HEADER.size : HEADER.size + length])
    del received[: HEADER.size + length]
    return verb, number, body


def read_some(file: int) -> "bytes | None":
    """None if there is nothing yet, and empty at the end."""
    try:
        return os.read(file, CHUNK)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def write_some(file: int, pending: bytearray) -> bool:
    """Removes what it could write. False if the reader is gone."""
    try:
        if pending:
            del pending[: os.write(file, pending[: 4 * CHUNK])]
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True
