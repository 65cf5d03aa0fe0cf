"""Process 1 of a sandbox: runs commands, relays connections to the host, and enforces the limits.

It runs on the sandbox's own Python (3.8 or later) or on the portable one, so it uses the standard library alone, and
only modules that import in no time: `signal` and `ctypes` would add half to a start, their C parts nothing.

It talks to the host in frames over standard input and output, which is all that crosses into a container engine's
virtual machine. When its input ends it exits, and the kernel kills everything else.
"""

import _ctypes
import _signal as signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import resource
import select
import struct
import sys
import time

POLL_SECONDS = 0.05
RECOUNT_SECONDS = 2.0
THREADS_PER_PROCESS = 4
MAX_FILES = 100_000  # Empty files take no room on a tmpfs, only kernel memory.
RESERVE_BYTES = 4 << 20
KEPT_BYTES = 4 << 20  # At each end of an output.
MAX_OUTPUT_BYTES = 256 << 20  # Past this the pipe is closed, which ends a writer that would never stop.
MAX_UNREAD_BYTES = 32 << 20  # Of all relayed connections, in each direction.
CHUNK = 1 << 16
KILLED = 137
PR_SET_DUMPABLE = 4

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


class WritableRoot:
    """It shares its disk with other sandboxes, and counting its files is slow.

    So they are counted only once the disk has lost more room than this sandbox may still take.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.taken_at_most, self.free = limit, 0, free_bytes()
        self.started, self.counted = time.time() - 0.02, 0.0  # Files are stamped by a coarser clock.

    def is_full(self) -> bool:
        before, self.free = self.free, free_bytes()
        self.taken_at_most += max(before - self.free, 0)
        if self.taken_at_most <= self.limit or time.monotonic() - self.counted < RECOUNT_SECONDS:
            return False
        self.taken_at_most, self.counted = self.count(), time.monotonic()
        return self.taken_at_most > self.limit

    def count(self) -> int:
        sizes, folders, device = {}, ["/"], device_of("/")
        while folders:
            try:
                for entry in list(os.scandir(folders.pop())):
                    status = entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False) and status.st_dev == device:
                        folders.append(entry.path)
                    if status.st_ctime >= self.started:
                        sizes[status.st_ino] = 512 * status.st_blocks
            except OSError:  # It changed meanwhile.
                pass
        return sum(sizes.values())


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


def reserve_room(disk: str) -> int:
    file = os.open(f"{disk}/.reserve", os.O_CREAT | os.O_RDWR)
    os.unlink(f"{disk}/.reserve")
    os.posix_fallocate(file, 0, RESERVE_BYTES)
    return file


def free_bytes() -> int:
    disk = os.statvfs("/")
    return disk.f_bfree * disk.f_frsize


def device_of(path: str) -> "int | None":
    try:
        return os.stat(path).st_dev
    except OSError:
        return None


def count_threads(pid: str) -> int:
    """Only a pod can pass this limit. Elsewhere the kernel holds to it."""
    try:
        return os.stat(f"/proc/{pid}/task").st_nlink - 2
    except OSError:
        return 0


def private_memory(pid: str) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared = map(int, file.read().split()[:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * resource.getpagesize()


def own_share_of_memory(pid: str) -> int:
    """Slower to find, but a page that forked processes share counts once. Another user's process does not tell."""
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            return int(file.read().split(b"Pss_Anon:")[1].split()[0]) << 10
    except (OSError, IndexError):
        return private_memory(pid)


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
