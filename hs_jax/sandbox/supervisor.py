"""Process 1 of a sandbox: starts commands, reports their exits, and enforces the limits.

It runs on the sandbox's own Python (3.8 or later), so it uses the standard library alone, and only modules
that import in no time. The host sends requests over the socket on standard input, each with the command's
streams attached, so no output passes through here. When the socket closes this process exits, and the kernel
kills everything else.
"""

import _socket
import ctypes
import marshal
import os
import resource
import select
import signal
import struct
import sys

POLL_SECONDS = 0.05
MAX_FILES = 100_000  # Empty files take no room on a tmpfs, only kernel memory.
RESERVE_BYTES = 4 << 20
PR_SET_DUMPABLE = 4


class Supervisor:
    def __init__(self, memory_bytes: int, processes: int, disks: "list[str]") -> None:
        self.host = _socket.socket(fileno=0)
        self.memory_bytes = memory_bytes
        self.processes = processes
        self.commands: "dict[int, int]" = {}  # Process id to request number.
        self.has_children = False
        # Room held back on each disk, so that the grader can work on one that the agent has filled.
        self.reserves = [os.open(disk, os.O_TMPFILE | os.O_RDWR) for disk in disks]
        for reserve in self.reserves:
            os.posix_fallocate(reserve, 0, RESERVE_BYTES)

    def serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.host.send(b"exit 0 0")
        while True:
            ready = select.select([0, woken], [], [], POLL_SECONDS if self.has_children else None)[0]
            if woken in ready:
                os.read(woken, 4096)
            if 0 in ready and not self.handle_request():
                return
            # Exits are collected first and reported last, so the host hears of a limit before its effects.
            exits = self.reap(os.WNOHANG)
            limit = self.limit_passed()
            if limit:
                self.host.send(b"limit " + limit)
                exits += self.kill_everything()
            self.report(exits)

    def handle_request(self) -> bool:
        message, attached, _, _ = self.host.recvmsg(64, _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
        if not message:
            return False
        verb, number = message.split()[0], int(message.split()[1])
        if verb == b"run":
            self.start(number, struct.unpack("4i", attached[0][2]))
        elif verb == b"listen":
            self.listen(number, int(message.split()[2]))
        elif verb == b"kill":
            for pid in [pid for pid, owner in self.commands.items() if owner == number]:
                kill(pid)  # It may not have made its process group yet.
                kill(-pid)
        else:
            exits = self.kill_everything()
            while self.reserves:
                os.close(self.reserves.pop())
            self.report([*exits, (number, 0)])
        return True

    def listen(self, number: int, port: int) -> None:
        """A socket stays in the network where it was made, so the host can serve this one without a relay."""
        listener = _socket.socket()
        try:
            listener.bind(("127.0.0.1", port))
            listener.listen(128)
            attached = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener.fileno()))]
            self.host.sendmsg([b"listening %d" % number], attached)
        except OSError:
            self.report([(number, -1)])
        finally:
            listener.close()

    def start(self, number: int, files: "tuple[int, ...]") -> None:
        pid = os.fork()
        if pid == 0:
            self.become_command(*files)
        self.commands[pid] = number
        self.has_children = True
        for file in files:
            os.close(file)

    def become_command(self, request: int, stdin: int, stdout: int, stderr: int) -> None:
        try:
            for target, file in enumerate((stdin, stdout, stderr)):
                os.dup2(file, target)
            argv, cwd, environment = marshal.loads(os.read(request, os.fstat(request).st_size))
            os.setsid()
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            lower_limit(resource.RLIMIT_CORE, 0)
            lower_limit(resource.RLIMIT_DATA, self.memory_bytes)
            if counts_processes_per_sandbox():
                lower_limit(resource.RLIMIT_NPROC, 4 * self.processes)  # It counts threads too.
            os.chdir(cwd)
            os.execvpe(argv[0], argv, environment)
        except (OSError, ValueError) as error:
            os.write(2, f"cannot start the command: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def reap(self, options: int) -> "list[tuple[int, int]]":
        exits: "list[tuple[int, int]]" = []
        try:
            while True:
                pid, status = os.waitpid(-1, options)
                if pid == 0:
                    return exits
                if pid in self.commands:
                    code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    exits.append((self.commands.pop(pid), code))
        except ChildProcessError:
            self.has_children = False
            return exits

    def kill_everything(self) -> "list[tuple[int, int]]":
        kill(-1)
        return self.reap(0)

    def report(self, exits: "list[tuple[int, int]]") -> None:
        for number, code in exits:
            self.host.send(b"exit %d %d" % (number, code))

    def limit_passed(self) -> bytes:
        pids = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        if len(pids) > self.processes:
            return b"process_limit"
        if sum(map(private_memory, pids)) > self.memory_bytes:
            return b"memory_limit"
        for disk in map(os.fstatvfs, self.reserves):
            if disk.f_bavail == 0 or disk.f_files - disk.f_ffree > MAX_FILES:
                return b"disk_limit"
        return b""


def private_memory(pid: str) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared = map(int, file.read().split()[:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * resource.getpagesize()


def counts_processes_per_sandbox() -> bool:
    """Before Linux 5.14 the limit counts all that the user runs on the host."""
    return [int(part) for part in os.uname().release.replace("-", ".").split(".")[:2]] >= [5, 14]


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
    # Commands run as the same user. This closes ptrace and /proc/1/fd to them, and the kernel drops their
    # signals to a process 1 that has no handler.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    Supervisor(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]).serve()
    os._exit(0)
