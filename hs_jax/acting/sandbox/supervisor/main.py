"""Runs commands, and stops them at a limit. When its input ends it exits, and the kernel kills everything else."""

import _ctypes
import _signal as signal  # type: ignore[import-not-found]
import marshal
import os
import resource
import select
import sys
import time

from hs_jax.acting.sandbox.supervisor.relay import Relay
from hs_jax.acting.sandbox.supervisor.usage import (
    MAX_FILES,
    THREADS_PER_PROCESS,
    WritableRoot,
    count_threads,
    device_of,
    own_share_of_memory,
    private_memory,
    reserve_room,
)
from hs_jax.acting.sandbox.supervisor.wire import (
    ANSWER,
    DATA,
    EXIT,
    INPUT,
    KEPT_BYTES,
    KILL,
    LIMIT,
    LISTEN,
    RUN,
    STOP,
    frame,
    read_some,
    take_frame,
    write_some,
)

POLL_SECONDS = 0.05
MAX_OUTPUT_BYTES = 256 << 20  # Past this the pipe is closed, which ends a writer that would never stop.
KILLED = 137
PR_SET_DUMPABLE = 4


class Output:
    """Keeps the start and the end of what is written to `writer`, which the caller closes."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        self.head, self.tail = bytearray(), bytearray()
        self.total = 0
        self.collecting = self.open = True
        os.set_blocking(self.reader, False)

    def read(self) -> bool:
        data = read_some(self.reader) if self.open else None
        if data is None:
            return False
        self.total += len(data)
        if self.collecting:
            room = KEPT_BYTES - len(self.head)
            self.head += data[:room]
            self.tail += data[room:]
            del self.tail[:-KEPT_BYTES]
        if not data or self.total > MAX_OUTPUT_BYTES:
            self.open = False
            os.close(self.reader)
        return True

    def take(self) -> bytes:
        """A background child may still hold the pipe. What it writes later is read and dropped."""
        for _ in range(32):  # More than a pipe can hold.
            if not self.read():
                break
        output = bytes(self.head + self.tail)
        self.collecting, self.head, self.tail = False, bytearray(), bytearray()
        return output


class Supervisor:
    def __init__(self, limits: "list[int]", workspace: str, disks: "list[str]", greeting: bytes) -> None:
        self.memory_bytes, self.processes, self.threads, root_bytes = limits
        self.root = WritableRoot(root_bytes) if root_bytes else None
        self.workspace, self.devices = workspace, set(map(device_of, disks))
        self.inbox, self.outbox = bytearray(), bytearray(frame(ANSWER, 0, greeting))
        self.relay = Relay(self.outbox)
        self.next_input = os.memfd_create("stdin")
        self.commands: "dict[int, tuple[int, Output, Output]]" = {}  # By process id, with the request's number.
        self.outputs: "list[Output]" = []
        self.has_children = False
        # Room held back on each disk, so that the grader can work on one that the agent has filled.
        self.reserves = [reserve_room(disk) for disk in disks]

    def serve(self) -> None:
        woken, wake = os.pipe()
        for file in (0, 1, woken, wake):
            os.set_blocking(file, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        checked = 0.0
        while write_some(1, self.outbox):
            ready = self.wait(woken)
            if woken in ready:
                read_some(woken)
            for output in self.outputs:
                if output.reader in ready:
                    output.read()
            if 0 in ready and not self.handle_requests():
                return
            self.relay.advance(ready)
            # Exits are collected first and reported last, so the host hears of a limit before its effects.
            exits = self.reap(os.WNOHANG)
            if woken in ready or exits or time.monotonic() - checked >= POLL_SECONDS:
                limit, checked = self.limit_passed(), time.monotonic()
                if limit:
                    self.stop_at(limit)
            self.report(exits)

    def wait(self, woken: int) -> "dict[int, int]":
        self.outputs = [output for output in self.outputs if output.open]
        poll = select.poll()
        for file in (0, woken, *(output.reader for output in self.outputs)):
            poll.register(file, select.POLLIN)
        if self.outbox:
            poll.register(1, select.POLLOUT)
        for file, events in self.relay.interests():
            poll.register(file, events)
        return dict(poll.poll(1000 * POLL_SECONDS if self.has_children else None))

    def handle_requests(self) -> bool:
        data = read_some(0)
        self.inbox += data or b""
        while request := take_frame(self.inbox):
            verb, number, body = request
            if verb in (RUN, DATA):  # An agent's own program starts its commands once it has the model's reply.
                self.mend_workspace()
            if verb == INPUT:
                os.write(self.next_input, body)
            elif verb == RUN:
                self.start(number, *marshal.loads(body))
            elif verb == KILL:
                for pid in [pid for pid, command in self.commands.items() if command[0] == number]:
                    kill(pid)  # It may not have made its process group yet.
                    kill(-pid)
            elif verb == STOP:
                self.kill_everything()
                self.root = None
                while self.reserves:
                    os.close(self.reserves.pop())
                self.outbox += frame(ANSWER, number)
            elif verb == LISTEN:
                self.relay.listen(number, int(body))
            else:
                self.relay.from_host(verb, number, body)
        return data != b""

    def mend_workspace(self) -> None:
        """Commands start in it, also after one has removed it, closed it or put something else in its place."""
        device = device_of(f"{self.workspace}/.")
        if device in self.devices or (device is not None and not self.devices):
            return
        path = ""
        for name in self.workspace.strip("/").split("/"):
            path += f"/{name}"
            if not self.devices and os.path.isdir(path):  # The image's own links and modes stay.
                continue
            for repair in (os.unlink, os.mkdir, lambda folder: os.chmod(folder, 0o755)):
                try:
                    repair(path)
                except OSError:  # That one was not needed.
                    pass

    def start(self, number: int, argv: "list[str]", cwd: str, environment: "dict[str, str]", ids: "list[int]") -> None:
        stdin, self.next_input = self.next_input, os.memfd_create("stdin")
        os.lseek(stdin, 0, os.SEEK_SET)
        stdout, stderr = Output(), Output()
        self.outputs += [stdout, stderr]
        files = stdin, stdout.writer, stderr.writer
        try:
            pid = os.fork() or self.become_command(argv, cwd, environment, ids, files)
            self.commands[pid] = number, stdout, stderr
            self.has_children = True
        except BlockingIOError:  # A container's limit on threads binds this process too.
            self.stop_at(b"process_limit")
            self.outbox += frame(ANSWER, number, EXIT.pack(KILLED, False, 0))
        for file in files:
            os.close(file)

    def become_command(
        self, argv: "list[str]", cwd: str, env: "dict[str, str]", ids: "list[int]", files: "tuple[int, ...]"
    ) -> int:
        try:
            for target, file in enumerate(files):
                os.dup2(file, target)
            os.setsid()
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            lower_limit(resource.RLIMIT_CORE, 0)
            if self.devices:  # A task's own image may hold programs that reserve far more than they use.
                lower_limit(resource.RLIMIT_DATA, self.memory_bytes)
            if self.threads:
                lower_limit(resource.RLIMIT_NPROC, self.threads)
            os.chdir(cwd)
            if ids:
                for target in range(len(files)):  # So that it can open /dev/stdout.
                    os.fchown(target, ids[0], ids[1])
                os.setgroups(ids[1:])
                os.setgid(ids[1])
                os.setuid(ids[0])
            os.execvpe(argv[0], argv, env)
        except (OSError, ValueError) as error:
            os.write(2, f"cannot start the command: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def reap(self, options: int) -> "list[tuple[int, int]]":
        """The process id and the exit code of each command that has ended."""
        exits: "list[tuple[int, int]]" = []
        try:
            while True:
                pid, status = os.waitpid(-1, options)
                if pid == 0:
                    return exits
                if pid in self.commands:
                    exits.append((pid, 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)))
        except ChildProcessError:
            self.has_children = False
            return exits

    def report(self, exits: "list[tuple[int, int]]") -> None:
        for pid, code in exits:
            number, stdout, stderr = self.commands.pop(pid)
            out, err = stdout.take(), stderr.take()
            clipped = len(out) + len(err) < stdout.total + stderr.total
            self.outbox += frame(ANSWER, number, EXIT.pack(code, clipped, len(out)) + out + err)

    def stop_at(self, limit: bytes) -> None:
        self.outbox += frame(LIMIT, 0, limit)
        self.kill_everything()

    def kill_everything(self) -> None:
        kill(-1)
        self.report(self.reap(0))

    def limit_passed(self) -> bytes:
        pids = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        if len(pids) > self.processes or sum(map(count_threads, pids)) > THREADS_PER_PROCESS * self.processes:
            return b"process_limit"
        if all(sum(map(measure, pids)) > self.memory_bytes for measure in (private_memory, own_share_of_memory)):
            return b"memory_limit"
        for disk in map(os.fstatvfs, self.reserves):
            if disk.f_bavail == 0 or disk.f_files - disk.f_ffree > MAX_FILES:
                return b"disk_limit"
        return b"disk_limit" if self.root and self.root.is_full() else b""


class CFunction(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL


def lower_limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def kill(target: int) -> None:
    try:
        os.kill(target, signal.SIGKILL)
    except ProcessLookupError:
        pass


if __name__ == "__main__":
    if os.getpid() != 1:  # Anywhere else, kill(-1) would reach every process of the user.
        sys.exit("The supervisor runs only as process 1 of a sandbox.")
    with open("/proc/1/environ", "rb") as own:
        variables = own.read()
    # Commands run as the same user. This closes ptrace and /proc/1/fd to them, and the kernel drops their
    # signals to a process 1 that has no handler. gVisor does not, so a careless `pkill python` needs one.
    this_program = _ctypes.dlopen(None)  # type: ignore[arg-type]
    CFunction(_ctypes.dlsym(this_program, "prctl"))(PR_SET_DUMPABLE, 0, 0, 0, 0)
    for usual in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(usual, lambda *_: None)
    os.umask(0o022)
    workspace, *disks = map(os.path.abspath, sys.argv[5:])
    os.makedirs(workspace, exist_ok=True)
    Supervisor(list(map(int, sys.argv[1:5])), workspace, disks, os.fsencode(workspace) + b"\0" + variables).serve()
    os._exit(0)
