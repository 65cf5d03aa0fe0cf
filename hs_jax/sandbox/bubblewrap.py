"""One bubblewrap sandbox for one episode, seen from the host.

The sandbox lives exactly as long as the socket to its supervisor is open, so it cannot outlast an episode, a
cancel or a killed trainer. It has no file on the host.
"""

import asyncio
import contextlib
import itertools
import marshal
import os
import resource
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from hs_jax.errors import SandboxError
from hs_jax.protocols import CommandResult, LimitReachedError
from hs_jax.sandbox.layout import ENVIRONMENT, bubblewrap_command
from hs_jax.sandbox.output import OutputPipe
from hs_jax.settings import SandboxSettings
from hs_jax.trajectory.episode import Status

_PATIENCE_SECONDS = 60  # For the supervisor to answer, on however loaded a host.
_KILLED = 137
_MAX_BACKGROUND_PIPES = 16  # Each is a descriptor of ours, and all episodes draw on one limit.
_DESCRIPTORS = 65_536


class BubblewrapSandbox:
    def __init__(self, settings: SandboxSettings, workspace: str) -> None:
        self.workspace = workspace
        self._settings = settings
        self._numbers = itertools.count(1)
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._pipes: list[OutputPipe] = []
        self._listeners: list[socket.socket] = []
        self._limit: Status | None = None

    async def __aenter__(self) -> "BubblewrapSandbox":
        self._loop = asyncio.get_running_loop()
        _raise_descriptor_limit()
        with contextlib.ExitStack() as files:
            try:
                log = _memory_file(files, b"")
                self._launch(log, files)
            except OSError as error:
                raise SandboxError(f"bubblewrap did not start: {error}") from error
            try:
                await self._await_supervisor(self._expect(0))
            except BaseException:
                await self.__aexit__()
                raise
            if self._limit:
                await self.__aexit__()
                reason = os.pread(log, 2000, 0).decode(errors="replace").strip()
                raise SandboxError(reason or "The sandbox did not start in time.")
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._disconnect()
        for pipe in self._pipes:
            pipe.close()
        for listener in self._listeners:
            listener.close()
        await asyncio.shield(self._loop.run_in_executor(None, self._wait_for_exit))

    async def run(
        self,
        argv: Sequence[str],
        *,
        seconds: float | None,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        self._raise_at_limit()
        number = next(self._numbers)
        exited = self._expect(number)
        stdout, stderr = OutputPipe(), OutputPipe()
        self._pipes = [pipe for pipe in self._pipes if not pipe.closed] + [stdout, stderr]
        for pipe in [pipe for pipe in self._pipes if not pipe.collecting][:-_MAX_BACKGROUND_PIPES]:
            pipe.close()
        with contextlib.ExitStack() as files:
            files.callback(os.close, stdout.writer)
            files.callback(os.close, stderr.writer)
            request = marshal.dumps((list(argv), cwd or self.workspace, ENVIRONMENT | dict(env or {})), 4)
            inputs = [_memory_file(files, request), _memory_file(files, stdin)]
            self._send(b"run %d" % number, [*inputs, stdout.writer, stderr.writer])
        try:
            await asyncio.wait([exited], timeout=seconds)
        finally:
            if timed_out := not exited.done():
                self._send(b"kill %d" % number)
        await self._await_supervisor(exited)
        self._raise_at_limit()
        (out, out_clipped), (err, err_clipped) = stdout.take(), stderr.take()
        return CommandResult(exited.result(), out, err, timed_out, out_clipped or err_clipped)

    async def listen(self, port: int) -> socket.socket:
        number = next(self._numbers)
        descriptor = self._expect(number)
        self._send(b"listen %d %d" % (number, port))
        await self._await_supervisor(descriptor)
        if self._limit is Status.SANDBOX_LOST or descriptor.result() < 0:
            raise SandboxError(f"Port {port} could not be opened in the sandbox.")
        self._listeners.append(socket.socket(fileno=descriptor.result()))
        return self._listeners[-1]

    async def stop_processes(self) -> None:
        if self._limit is not Status.SANDBOX_LOST:
            number = next(self._numbers)
            stopped = self._expect(number)
            self._send(b"stop %d" % number)
            await self._await_supervisor(stopped)
        if self._limit is Status.SANDBOX_LOST:
            raise LimitReachedError(self._limit)
        self._limit = None

    def _launch(self, log: int, files: contextlib.ExitStack) -> None:
        inherited: list[int] = []

        def pass_file(content: bytes) -> int:
            inherited.append(_memory_file(files, content))
            return inherited[-1]

        command = bubblewrap_command(self._settings, self.workspace, pass_file)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            # The launcher's own environment would be readable inside, so it gets none. Its own session
            # keeps Ctrl-C from reaching it before the episode is cancelled.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env={},
                pass_fds=inherited,
                start_new_session=True,
            )
        self._socket = ours
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._receive)

    def _expect(self, number: int) -> asyncio.Future[int]:
        self._exits[number] = self._loop.create_future()
        return self._exits[number]

    async def _await_supervisor(self, answer: asyncio.Future[int]) -> None:
        if not answer.done():
            await asyncio.wait([answer], timeout=_PATIENCE_SECONDS)
        if not answer.done():
            self._disconnect()

    def _send(self, message: bytes, files: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._socket, [message], files)
        except OSError:
            self._disconnect()

    def _receive(self) -> None:
        try:
            message, attached, _, _ = socket.recv_fds(self._socket, 64, 1)
        except OSError:
            message, attached = b"", []
        match message.decode().split():
            case ["listening", number] if attached:
                os.set_inheritable(attached[0], False)
                self._exits.pop(int(number)).set_result(attached[0])
            case ["exit", number, code]:
                self._exits.pop(int(number)).set_result(int(code))
            case ["limit", status]:
                self._limit = self._limit or Status(status)
            case _:
                self._disconnect()

    def _disconnect(self) -> None:
        if self._limit is not Status.SANDBOX_LOST:
            self._limit = Status.SANDBOX_LOST
            self._loop.remove_reader(self._socket)
            self._socket.close()
        while self._exits:
            self._exits.popitem()[1].set_result(_KILLED)

    def _raise_at_limit(self) -> None:
        if self._limit:
            raise LimitReachedError(self._limit)

    def _wait_for_exit(self) -> None:
        """bubblewrap exits after the last process inside."""
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def _memory_file(files: contextlib.ExitStack, content: bytes) -> int:
    """Not `memfd_create`, which conda-forge's Python lacks."""
    file = files.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file.fileno()
