"""One sandbox for one episode, seen from the host. The kinds differ only in how they start the supervisor.

A sandbox lives exactly as long as its supervisor's input is open, so it cannot outlast an episode, a
cancel or a killed trainer.
"""

import abc
import asyncio
import contextlib
import functools
import itertools
import marshal
import re
import resource
import socket
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Generic, Self, TypeVar

from hs_jax.acting.sandbox.engine import Image
from hs_jax.acting.sandbox.layout import ENVIRONMENT, SUPERVISOR_SOURCE
from hs_jax.acting.sandbox.spec import Machine
from hs_jax.acting.sandbox.stopwatch import all_stopped
from hs_jax.acting.sandbox.streams import RelayedListener, Stream
from hs_jax.acting.sandbox.supervisor import wire
from hs_jax.core.errors import SandboxError, UserError
from hs_jax.core.protocols import CommandResult, LimitReachedError
from hs_jax.core.settings import SandboxSettings
from hs_jax.core.trajectory.episode import Status

MAX_CONNECTIONS = 64  # Each takes two descriptors of ours, and all episodes draw on one limit.
_PATIENCE_SECONDS = 60  # For the supervisor to answer, on however loaded a host.
_DESCRIPTORS = 10_240  # The most that macOS grants.
# What an engine or a cluster adds to an image's variables, and what would make two episodes differ.
_NOT_OF_THE_IMAGE = re.compile(r"KUBERNETES_\w+=.*|HOSTNAME=.*|HOME=/root|HOME=/|=")

Process = TypeVar("Process")


class SupervisedSandbox(abc.ABC, Generic[Process]):
    image_user = "0"  # For an image that could not be inspected beforehand.
    _start_seconds: float = _PATIENCE_SECONDS
    _shares_ports = False  # With the host, and so with other sandboxes.

    def __init__(
        self, settings: SandboxSettings, workspace: str, machine: Machine | None = None, image: Image | None = None
    ) -> None:
        self.workspace, self.environment = workspace, ENVIRONMENT
        self._settings, self._machine, self._own_image = settings, machine, image
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._listeners: dict[int, RelayedListener] = {}
        self._connections: dict[int, Stream] = {}
        self._received = bytearray()
        self._limit: Status | None = None

    @abc.abstractmethod
    def _launch(self, stdin: int, stdout: int, log: IO[bytes]) -> Process:
        """Starts a Python with `supervisor_arguments` and these streams."""

    @abc.abstractmethod
    def _wait_for_exit(self, process: Process) -> None:
        """Called in a thread once the streams are closed. Returns when nothing of the sandbox is left."""

    def _loss(self) -> Exception:
        """What it means that the supervisor is gone. On this machine the policy is the likely cause."""
        return LimitReachedError(Status.SANDBOX_LOST)

    async def __aenter__(self) -> Self:
        _raise_descriptor_limit()
        with contextlib.ExitStack() as files:
            try:
                log = files.enter_context(tempfile.TemporaryFile())
                # One pair would not do: closed with output unread it is reset, which Podman takes for no end of input.
                requests, stdin = map(files.enter_context, socket.socketpair())
                replies, stdout = map(files.enter_context, socket.socketpair())
                self._process = self._launch(stdin.fileno(), stdout.fileno(), log)
            except OSError as error:
                raise SandboxError(f"{self._settings.kind} did not start: {error}") from error
            stdin.close()
            stdout.close()
            self._requests = Stream(socket.socket(fileno=requests.detach()), lambda _: self._disconnect())
            self._replies = Stream(socket.socket(fileno=replies.detach()), self._receive)
            try:
                self._requests.send(SUPERVISOR_SOURCE)
                with all_stopped():
                    greeting = await self._answer(self._expect(0), self._start_seconds)
            except BaseException:
                await self.__aexit__()
                raise
            if self._limit:
                await self.__aexit__()
                log.seek(0)
                reason = log.read()[-2000:].decode(errors="replace").strip()
                raise SandboxError(reason or "The sandbox did not start in time.")
        workspace, *entries = greeting.decode(errors="replace").split("\0")
        self.first_variables = {name: value for entry in entries for name, _, value in [entry.partition("=")]}
        if self._machine:  # Its tests were written for the image's variables alone.
            self.workspace, self.environment = workspace, {"PATH": ENVIRONMENT["PATH"], **self._image_variables()}
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._disconnect()
        while self._listeners:
            self._listeners.popitem()[1].close()
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._wait_for_exit, self._process))

    async def run(
        self,
        argv: Sequence[str],
        *,
        seconds: float | None,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        ids: Sequence[int] = (),
    ) -> CommandResult:
        if isinstance(argv, str):  # Its first letter would be run, and a grader would blame the model.
            raise UserError(f'sandbox.run takes a list of words, such as ["sh", "-c", {argv!r}], and not a string.')
        self._raise_at_limit()
        environment = self.environment | dict(env or {})
        if env and "PATH" in env:  # Whoever extends the usual PATH means that of the image.
            environment["PATH"] = env["PATH"].replace(ENVIRONMENT["PATH"], self.environment["PATH"])
        request = marshal.dumps((list(argv), cwd or self.workspace, environment, list(ids)), 4)
        if len(request) > wire.KEPT_BYTES:
            return CommandResult(126, b"", b"cannot start the command: Argument list too long\n")
        for start in range(0, len(stdin), wire.CHUNK):
            self._send(wire.INPUT, 0, stdin[start : start + wire.CHUNK])
        number, exited = self._ask(wire.RUN, request)
        try:
            await asyncio.wait([exited], timeout=seconds)
        finally:
            if timed_out := not exited.done():
                self._send(wire.KILL, number)
        answer = await self._answer(exited)
        self._raise_at_limit()
        code, clipped, length = wire.EXIT.unpack_from(answer)
        split = wire.EXIT.size + length
        return CommandResult(code, answer[wire.EXIT.size : split], answer[split:], timed_out, clipped)

    async def listen(self, port: int) -> socket.socket:
        number, opened = self._ask(wire.LISTEN, b"%d" % (0 if self._shares_ports else port))
        if not (answer := await self._answer(opened)):
            raise SandboxError(f"Port {port} could not be opened in the sandbox.")
        self._listeners[number] = RelayedListener(int(answer))
        return self._listeners[number]

    async def stop_processes(self) -> None:
        await self._answer(self._ask(wire.STOP)[1])
        if self._limit is Status.SANDBOX_LOST:
            raise self._loss()
        self._limit = None

    def _image_variables(self) -> dict[str, str]:
        return {k: v for k, v in self.first_variables.items() if not _NOT_OF_THE_IMAGE.fullmatch(f"{k}={v}")}

    def _send(self, verb: int, number: int, body: bytes = b"") -> None:
        self._requests.send(wire.frame(verb, number, body))

    def _ask(self, verb: int, body: bytes = b"") -> tuple[int, asyncio.Future[bytes]]:
        number = next(self._numbers)
        self._send(verb, number, body)
        return number, self._expect(number)

    def _expect(self, number: int) -> asyncio.Future[bytes]:
        self._answers[number] = asyncio.get_running_loop().create_future()
        return self._answers[number]

    async def _answer(self, answer: asyncio.Future[bytes], seconds: float = _PATIENCE_SECONDS) -> bytes:
        """Empty if the sandbox is lost."""
        if not answer.done() and self._limit is not Status.SANDBOX_LOST:
            await asyncio.wait([answer], timeout=seconds)
        if not answer.done():
            self._disconnect()
        return answer.result()

    def _receive(self, data: bytes) -> None:
        self._received += data
        try:
            while received := wire.take_frame(self._received):
                self._handle(*received)
        except (KeyError, ValueError):  # An image's Python could print anything.
            self._disconnect()
        if not data:
            self._disconnect()

    def _handle(self, verb: int, number: int, body: bytes) -> None:
        if verb == wire.ANSWER:
            self._answers.pop(number).set_result(body)
        elif verb == wire.LIMIT:
            self._limit = self._limit or Status(body.decode())
        elif verb == wire.OPEN:
            self._open(number, self._listeners.get(int(body)))
        elif verb not in (wire.DATA, wire.CLOSE):
            raise ValueError(verb)
        elif number in self._connections:
            self._connections[number].send(body)
            unread = sum(len(connection.unsent) for connection in self._connections.values())
            if verb == wire.CLOSE or unread > wire.MAX_UNREAD_BYTES:
                self._relay(number, b"")

    def _open(self, number: int, listener: RelayedListener | None) -> None:
        if listener and len(self._connections) < MAX_CONNECTIONS:
            with contextlib.suppress(OSError):  # It is closed, or we are out of descriptors.
                self._connections[number] = Stream(listener.connect_one(), functools.partial(self._relay, number))
                return
        self._send(wire.CLOSE, number)

    def _relay(self, number: int, data: bytes) -> None:
        self._send(wire.DATA if data else wire.CLOSE, number, data)
        if not data:
            self._connections.pop(number).close()

    def _disconnect(self) -> None:
        self._limit = Status.SANDBOX_LOST
        self._requests.close()
        self._replies.close()
        while self._connections:
            self._connections.popitem()[1].close()
        while self._answers:
            self._answers.popitem()[1].set_result(b"")

    def _raise_at_limit(self) -> None:
        if self._limit:
            raise self._loss() if self._limit is Status.SANDBOX_LOST else LimitReachedError(self._limit)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
