"""Start Python processes cheaply, by forking a server that has already imported the libraries.

Only the imports are saved: each process runs the product's own command line from its beginning.
A test of start-up itself, or one that needs the network guard, must start a fresh process.
"""

import contextlib
import fcntl
import gc
import itertools
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from unittest import mock

_MOST_DESCRIPTORS = 16
_SAFE_TO_FORK = {
    "OMP_NUM_THREADS": "1",  # No library starts a pool of threads.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Looking for a GPU doesn't initialise CUDA.
}


class ForkServer:
    """Runs the code in `imports` once. It must run no torch operation, which would start threads.

    The libraries read `environment` while they are imported.
    """

    def __init__(self, imports, environment):
        self._requests, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - closed by `close`
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-P", __file__, imports],
                env=environment | _SAFE_TO_FORK,
                cwd="/",
                stdin=theirs,
                stdout=self._log,
                stderr=self._log,
            )

    def popen(self, command, *, env, stdin, stdout, stderr, start_new_session, **options):
        """Like `subprocess.Popen`, for `python -c` or `python -m` with its output in files."""
        assert (command[0], stdin, start_new_session) == (sys.executable, subprocess.DEVNULL, True)
        assert options.keys() <= {"cwd", "pass_fds"}
        descriptors = {1: stdout.fileno(), 2: stderr.fileno()}
        descriptors |= {number: number for number in options.get("pass_fds", ())}
        cwd = os.path.abspath(options.get("cwd") or ".")  # noqa: PTH100 - keeps symbolic links
        channel, theirs = Pipe()
        try:
            with theirs:
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), *descriptors.values()])
            channel.send((command[1:], dict(env), cwd, list(descriptors)))
            return _Forked(command, channel)
        except (EOFError, ConnectionError):
            self._log.seek(0)
            raise RuntimeError(f"The fork server failed:\n{self._log.read()}") from None

    def close(self):
        self._requests.close()
        self._server.kill()
        self._server.wait()
        self._log.close()


def forked_from(*servers):
    """A context in which `subprocess.Popen` forks each of `servers` in turn."""
    turns = itertools.cycle(servers)
    return mock.patch("subprocess.Popen", lambda *a, **k: next(turns).popen(*a, **k))


class _Forked:
    """The child sends its id over `channel`, and the server later sends its exit status."""

    def __init__(self, command, channel):
        self.args, self._channel, self.returncode = command, channel, None
        self.pid = channel.recv()["pid"]

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(timeout=0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._channel.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._channel:
                self.returncode = self._channel.recv()["status"]
        return self.returncode


def _serve(imports):
    """Fork once for each request, until the test process closes its end or dies."""
    gc.disable()
    exec(imports, {})
    gc.freeze()  # Collections skip these objects, so the children go on sharing their memory.
    gc.enable()
    requests, channels = socket.socket(fileno=0), {}

    def report_exits():
        for pid in list(channels):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with channels.pop(pid) as channel, contextlib.suppress(ConnectionError):
                    channel.send({"status": os.waitstatus_to_exitcode(status)})

    # Polling is simpler than a SIGCHLD handler, which could land in any of the libraries' threads.
    while True:
        report_exits()
        if not wait([requests], timeout=0.02 if channels else None):
            continue
        descriptors = socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)[1]
        if not descriptors:
            os._exit(0)
        channel = Connection(descriptors.pop(0))
        if pid := os.fork():
            channels[pid] = channel
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        try:
            for other in channels.values():
                other.close()
            _run(_become_new_process(channel, descriptors))
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)


def _become_new_process(channel, received):
    """Take on the requested files, folder and environment, and return Python's arguments."""
    import numpy as np
    import torch

    os.setsid()
    with channel:
        arguments, environment, cwd, numbers = channel.recv()
        channel.send({"pid": os.getpid()})

    # Move every descriptor out of the way first, in case one has another's wanted number.
    received, numbers = [os.open(os.devnull, os.O_RDONLY), *received], [0, *numbers]
    moved = [fcntl.fcntl(source, fcntl.F_DUPFD, max(numbers) + 1) for source in received]
    for source in received:
        os.close(source)
    for source, number in zip(moved, numbers, strict=True):
        os.dup2(source, number)
        os.close(source)

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    # Python reseeds its own generator after a fork, but these two don't.
    np.random.seed()
    torch.default_generator.seed()
    return arguments


def _run(arguments):
    kind, program, *rest = itertools.dropwhile(lambda word: word in ("-u", "-P"), arguments)
    assert kind in ("-c", "-m"), arguments
    sys.argv = [kind, *rest]
    if kind == "-c":
        exec(program, {"__name__": "__main__"})
    else:
        sys.modules.pop(program, None)  # Or runpy warns that it has been imported already.
        runpy.run_module(program, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
