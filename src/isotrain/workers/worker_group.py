"""The driver's side of a group of child processes, which can run one job after another."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from isotrain.errors import IsotrainError, WorkerError, WorkerLostError
from isotrain.system.failures import first_cause, grace_seconds, pickled
from isotrain.workers.base import Item, Load, Reporting, Result, Supervision, Worker
from isotrain.workers.fork_server import ForkServer, describe_exit
from isotrain.workers.heartbeat import Heartbeat, heartbeat_seconds
from isotrain.workers.machine import LOOPBACK_COLLECTIVES, accelerate_environment
from isotrain.workers.stalls import StalledError, StallMonitor
from isotrain.workers.worker_process import WorkerSpec

_POLL_SECONDS = 0.05
_ITEMS_AHEAD_PER_WORKER = 4

Message = tuple[int, str, Any]
"""A worker's rank, the kind of message, and its content."""


def shared_environment(size: int, threads: int) -> dict[str, str]:
    """The variables that are the same on all workers, which libraries may read on import."""
    return {
        **os.environ,
        **LOOPBACK_COLLECTIVES,
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": str(threads),
    }


class WorkerGroup:
    """Processes that start with the first job, and are ended by `close` or by a failure."""

    def __init__(self, size: int, device_type: str, server: ForkServer) -> None:
        self.size, self.device_type, self._server = size, device_type, server
        self.closed = False
        self._children: list[_Child] = []
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._scratch = Path(tempfile.mkdtemp(dir=server.scratch))

    def run(
        self,
        job: Callable[[Worker], Result],
        supervision: Supervision,
        threads: int,
        stall_timeout: float | None = None,
    ) -> Result:
        results: dict[int, Result] = {}
        failures: list[IsotrainError] = []
        deadline, stopping = math.inf, False
        with self._closed_on_error():
            self._begin(
                "run", job, supervision.log_dir, threads, stall_timeout, supervision.stop.is_set()
            )
            while len(results) + len(failures) < self.size and time.monotonic() < deadline:
                if supervision.stop.is_set() and not stopping:
                    stopping = True
                    for child in self._children:
                        child.send("stop")
                match self._receive():
                    case _, "event", event:
                        supervision.on_event(pickle.loads(event))
                    case rank, "result", result:
                        results[rank] = pickle.loads(result)
                        self._monitor.forget(rank)
                    case rank, "failure", failure:
                        self._monitor.forget(rank)
                        # Wait before raising: this may be a connection error caused by another
                        # worker's death, and `_receive` will then raise that death instead.
                        failures.append(failure)
                        deadline = min(deadline, time.monotonic() + grace_seconds(failure))
        if not failures:
            return results[0]
        in_step = len(failures) == self.size and len(set(map(type, failures))) == 1
        if not in_step or isinstance(failures[0], WorkerError):
            self.close()
        raise first_cause(failures)

    def map(
        self,
        load: Load[Item, Result],
        items: Iterable[Item],
        log_dir: Path,
        threads: int,
        stall_timeout: float | None = None,
    ) -> Iterator[Result]:
        source = iter(items)
        # Each worker first replies to `load`, so a failed load is seen even with no items.
        owed: list[list[int | None]] = [[None] for _ in range(self.size)]
        finished: dict[int | None, bytes] = {}
        sent = yielded = 0
        with self._closed_on_error():
            self._begin("load", load, log_dir, threads, stall_timeout)
            while True:
                room = self.size * _ITEMS_AHEAD_PER_WORKER - (sent - yielded)
                for item in itertools.islice(source, room):
                    idlest = min(range(self.size), key=lambda rank: len(owed[rank]))
                    self._children[idlest].send("item", pickled(item))
                    owed[idlest].append(sent)
                    sent += 1
                if yielded in finished:
                    yield pickle.loads(finished.pop(yielded))
                    yielded += 1
                elif not any(owed):
                    return
                else:
                    match self._receive():
                        case rank, "result", result:
                            finished[owed[rank].pop(0)] = result
                        case _, "failure", failure:
                            raise failure

    def spread(
        self,
        function: Reporting[Item],
        items: Iterable[Item],
        receive: Callable[[Any], None],
        log_dir: Path,
        threads: int,
    ) -> None:
        source, busy = iter(items), self.size
        with self._closed_on_error():
            self._begin("load", lambda _: function, log_dir, threads, None)
            while busy:
                match self._receive():
                    case _, "event", report:
                        receive(pickle.loads(report))
                    case rank, "result", _:
                        busy -= 1
                        for item in itertools.islice(source, 1):
                            self._children[rank].send("reporting", pickled(item))
                            busy += 1
                    case _, "failure", failure:
                        raise failure

    def close(self) -> None:
        self.closed = True
        children, self._children = self._children, []
        for child in children:
            child.process.kill()
        for child in children:
            child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _begin(
        self,
        kind: str,
        work: object,
        log_dir: Path,
        threads: int,
        stall_timeout: float | None,
        stopped: bool = False,
    ) -> None:
        payload = pickled(work)
        log_dir.mkdir(parents=True, exist_ok=True)
        self._monitor = StallMonitor(range(self.size), stall_timeout)
        seconds = heartbeat_seconds(stall_timeout)
        specs = [self._spec(rank, log_dir, threads, seconds, stopped) for rank in range(self.size)]
        for spec in specs[len(self._children) :]:
            self._children.append(_Child(spec, self._server, self._inbox))
        for child, spec in zip(self._children, specs, strict=True):
            child.log = spec.log
            child.send(kind, payload, spec)

    def _spec(
        self, rank: int, log_dir: Path, threads: int, seconds: float, stopped: bool
    ) -> WorkerSpec:
        environment = {
            **shared_environment(self.size, threads),
            **accelerate_environment(self.device_type),
            **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        }
        return WorkerSpec(
            rank=rank,
            world_size=self.size,
            device_type=self.device_type,
            threads=threads,
            stopped=stopped,
            heartbeat_seconds=seconds,
            log=log_dir.absolute() / f"worker-{rank}.log",
            store=self._scratch / "store",
            cwd=Path.cwd(),
            environment=environment,
            import_path=[str(entry) for entry in sys.path],
        )

    def _receive(self) -> Message | None:
        """The next message, or None after a short wait. Raises if a worker has died or stalled."""
        for rank, child in enumerate(self._children):
            self._monitor.hear(rank, child.heartbeat)
        if stall := self._monitor.check():
            raise StalledError(stall)
        try:
            rank, kind, content = self._inbox.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        if kind == "gone":
            raise WorkerLostError(f"Worker {rank} {self._children[rank].cause_of_death()}")
        return rank, kind, content


class _Child:
    def __init__(
        self, spec: WorkerSpec, server: ForkServer, inbox: queue.SimpleQueue[Message]
    ) -> None:
        self.log = spec.log
        self.heartbeat: Heartbeat | None = None
        self._connection, theirs = Pipe()
        with theirs:
            self.process = server.fork(theirs)
        self._reader = threading.Thread(target=self._read, args=(spec.rank, inbox), daemon=True)
        self._reader.start()
        # A frozen worker reads nothing, and the driver must stay free to notice that.
        self._sender = ThreadPoolExecutor(1)

    def send(self, kind: str, payload: bytes = b"", spec: WorkerSpec | None = None) -> None:
        """A failure to send is ignored, because the reader reports a dead worker."""
        self._sender.submit(self._connection.send, (kind, payload, spec))

    def wait(self) -> None:
        self.process.wait()
        self._reader.join(timeout=5)
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()

    def cause_of_death(self) -> str:
        status = self.process.wait(timeout=10)
        cause = "closed its connection to the driver" if status is None else describe_exit(status)
        return f"{cause}. Its output is in {self.log}."

    def _read(self, rank: int, inbox: queue.SimpleQueue[Message]) -> None:
        try:
            while True:
                kind, content = self._connection.recv()
                if kind == "heartbeat":
                    self.heartbeat = content
                else:
                    inbox.put((rank, kind, content))
        except (EOFError, OSError):
            pass
        finally:
            inbox.put((rank, "gone", None))
