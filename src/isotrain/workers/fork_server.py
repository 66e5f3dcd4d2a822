"""A process that imports the libraries once, and then forks each local worker.

The driver itself can't be forked safely: it has run the tokenizer's threads, it may have started
CUDA, and a user's program may have threads of its own. So the server is a new process that only
imports. It is the workers' parent, and tells the driver how each one ended.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

from isotrain.errors import WorkerLostError
from isotrain.workers import worker_process

# A scheduler may send SIGTERM to every process. The server must outlive it, so that the workers can
# save. Each worker unblocks it once it has a handler.
_BOOTSTRAP = """\
import sys; sys.path[:] = sys.argv[5:]
import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
from isotrain.workers.fork_server import main; main()"""
# With this, a library that looks for a GPU while it is imported doesn't start CUDA.
_FORK_SAFE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_THREADS = Path("/proc/self/task")
_CUDA_ERROR_NOT_INITIALIZED = 3
_WATCH_SECONDS = 0.5


class ForkServer:
    """Starts in the background. The libraries read `environment` while they are imported."""

    def __init__(self, modules: Sequence[str], environment: Mapping[str, str]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="isotrain-"))
        """A private folder, which is removed even if the driver is killed."""
        self._log = self.scratch / "server.log"
        self._requests, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                _command_line(theirs.fileno(), os.getpid(), self.scratch, modules),
                env={**environment, **_FORK_SAFE},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the driver's to handle.
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, connection: Connection[Any, Any]) -> ForkedProcess:
        """Start a worker that takes its requests from `connection`. Waits for the imports."""
        channel, theirs = Pipe()
        try:
            with theirs:
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), connection.fileno()])
            return ForkedProcess(channel.recv(), channel)
        except (EOFError, ConnectionError):
            ending = describe_exit(self._process.wait())
            output = self._log.read_text(errors="replace")[-2000:]
            raise WorkerLostError(
                f"The process that starts the workers {ending}. {output}".strip()
            ) from None

    def close(self) -> None:
        if self.is_alive():
            _kill_group(self._process.pid)
        self._process.wait()
        self._requests.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


class ForkedProcess:
    """The driver's handle on a worker. Whatever the worker started is killed when it ends."""

    def __init__(self, pid: int, channel: Connection[Any, Any]) -> None:
        self._pid, self._channel = pid, channel
        self._status: int | None = None

    def kill(self) -> None:
        if self._status is None:
            with suppress(ConnectionError):
                self._channel.send("kill")

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status as `subprocess` gives it, or None if the worker is still running."""
        if self._status is None and self._channel.poll(timeout):
            try:
                self._status = self._channel.recv()
            except (EOFError, ConnectionError):  # The server has died.
                _kill_group(self._pid)
                self._status = -signal.SIGKILL
            self._channel.close()
        return self._status


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL; running out of memory is the usual cause"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def main() -> None:
    descriptor, driver, scratch, modules = sys.argv[1:5]
    del sys.argv[1:]
    server = _Server(socket.socket(fileno=int(descriptor)), int(driver), Path(scratch))
    server.preload(modules.split())
    pid = os.getpid()
    worker_process.main(server.serve(), parent=pid)


class _Server:
    def __init__(self, requests: socket.socket, driver: int, scratch: Path) -> None:
        self._requests, self._driver, self._scratch = requests, driver, scratch
        self._channels: dict[int, Connection[Any, Any]] = {}
        self._killed: set[int] = set()

    def preload(self, modules: list[str]) -> None:
        """Import `modules`, up to the first one that makes a fork unsafe."""
        if not _THREADS.is_dir():
            return  # Only Linux can tell, and macOS's own libraries don't survive a fork.
        # Libraries may change these, and a second start must find them as the first did.
        environment, import_path = dict(os.environ), list(sys.path)
        # A timer watches the driver meanwhile, because this process must have no other thread.
        signal.signal(signal.SIGALRM, lambda *_: self._follow_driver())
        signal.siginterrupt(signal.SIGALRM, False)
        gc.disable()
        for count, name in enumerate(modules):
            signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS, _WATCH_SECONDS)
            with suppress(Exception):  # A job that needs the module will raise the error itself.
                importlib.import_module(name)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if _cuda_has_started() or _has_other_threads():
                # An import can't be undone, so start again. The workers will import the rest.
                sys.path[:] = import_path
                descriptor = self._requests.fileno()
                command = _command_line(descriptor, self._driver, self._scratch, modules[:count])
                os.execve(command[0], command, environment)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        gc.freeze()  # Collections skip these objects, so the workers go on sharing their memory.
        gc.enable()

    def serve(self) -> Connection[Any, Any]:
        """Fork once for each request. This returns only in a new worker, with its connection."""
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            self._follow_driver()
            running = {pid: c for pid, c in self._channels.items() if pid not in self._killed}
            ready = wait([self._requests, woken, *running.values()], _WATCH_SECONDS)
            if woken in ready:
                woken.recv(4096)
            for pid, channel in running.items():
                if channel in ready:
                    with suppress(EOFError, ConnectionError):
                        channel.recv()
                    self._killed.add(pid)
                    os.kill(pid, signal.SIGKILL)
            self._report_exits()
            if self._requests in ready and (connection := self._fork()):
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                for inherited in (self._requests, woken, waker):
                    inherited.close()
                return connection

    def _fork(self) -> Connection[Any, Any] | None:
        descriptors = socket.recv_fds(self._requests, 1, 2)[1]
        if not descriptors:
            self._exit()
        os.set_inheritable(descriptors[1], False)
        channel: Connection[Any, Any] = Connection(descriptors[0])
        connection: Connection[Any, Any] = Connection(descriptors[1])
        if (pid := os.fork()) == 0:
            os.setsid()
            for inherited in (channel, *self._channels.values()):
                inherited.close()
            _forget_server_state()
            return connection
        connection.close()
        self._channels[pid] = channel
        with suppress(ConnectionError):
            channel.send(pid)
        return None

    def _report_exits(self) -> None:
        for pid in list(self._channels):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                _kill_group(pid)  # Processes that it forked would hold its connection open.
                self._killed.discard(pid)
                with self._channels.pop(pid) as channel, suppress(ConnectionError):
                    channel.send(os.waitstatus_to_exitcode(status))

    def _follow_driver(self) -> None:
        # A process that the driver forked can keep the socket open after the driver's death.
        if os.getppid() != self._driver:
            self._exit()

    def _exit(self) -> NoReturn:
        for pid in self._channels:
            os.kill(pid, signal.SIGKILL)
            _kill_group(pid)
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0)


def _command_line(descriptor: int, driver: int, scratch: Path, modules: Sequence[str]) -> list[str]:
    arguments = [descriptor, driver, scratch, " ".join(modules), *sys.path]
    return [sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, arguments)]


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _cuda_has_started() -> bool:
    """Ask NVIDIA's driver, since any library can start CUDA without torch's knowledge."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _has_other_threads() -> bool:
    """A fork copies only one thread, so a worker would wait for ever for the others."""

    def found() -> bool:
        names = []
        for thread in _THREADS.iterdir():
            with suppress(OSError):  # It has just ended.
                names.append((thread / "comm").read_text().strip())
        # pyarrow's allocator has a thread, and handles forks itself.
        return sum(name != "jemalloc_bg_thd" for name in names) > 1

    if not found():
        return False
    # NumPy's OpenBLAS ends its threads at a fork, and starts them again when it needs them.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return found()


def _forget_server_state() -> None:
    """Python reseeds its own generator after a fork, but NumPy and torch don't."""
    tempfile.tempdir = None
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
