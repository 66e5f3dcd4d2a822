"""The program that each process of a `WorkerGroup` runs."""

from __future__ import annotations

import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from isotrain.credentials import print_traceback
from isotrain.events import Event
from isotrain.system.failures import as_failure
from isotrain.workers.base import Worker
from isotrain.workers.heartbeat import heartbeat_seconds, take_heartbeat
from isotrain.workers.machine import BACKENDS, claim_device


@dataclass(frozen=True)
class WorkerSpec:
    """Where and how a worker runs its next job."""

    rank: int
    world_size: int
    device_type: str
    threads: int
    stopped: bool
    heartbeat_seconds: float
    log: Path
    store: Path
    """The file through which the workers find each other."""
    cwd: Path
    environment: dict[str, str]
    import_path: list[str]


def main(connection: Connection[Any, Any], parent: int) -> None:
    faulthandler.enable()
    ChildWorker(connection, parent).serve()


class ChildWorker(Worker):
    def __init__(self, connection: Connection[Any, Any], parent: int) -> None:
        self._connection, self._parent = connection, parent
        self._requests: queue.SimpleQueue[tuple[str, bytes, WorkerSpec | None]] = (
            queue.SimpleQueue()
        )
        self._sending = threading.Lock()
        self._stop = False
        self._heartbeat_seconds = heartbeat_seconds(None)
        self._terminated = False
        self._function: Callable[..., Any] | None = None

    def emit(self, event: Event) -> None:
        self._send("event", cloudpickle.dumps(event))

    def stop_requested(self) -> bool:
        return self._stop or self._terminated

    def serve(self) -> None:
        """Run the driver's requests until it kills this process, or dies itself."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        while True:
            kind, payload, spec = self._requests.get()
            try:
                if spec:
                    self._apply(spec)
                self._send("result", cloudpickle.dumps(self._handle(kind, payload)))
            except BaseException as error:
                print_traceback()
                self._send("failure", as_failure(error, f"Worker {self.rank}"))
            self._terminated = False

    def _handle(self, kind: str, payload: bytes) -> object:
        if kind == "item" and self._function:
            return self._function(pickle.loads(payload))
        if kind == "reporting" and self._function:
            return self._function(pickle.loads(payload), self.emit)
        self._function = None
        if kind == "load":
            self._function = pickle.loads(payload)(self.device)
        elif kind == "run":
            self._join_process_group()
            result = pickle.loads(payload)(self)
            return result if self.rank == 0 else None
        return None

    def _apply(self, spec: WorkerSpec) -> None:
        self.rank, self.world_size, self._store = spec.rank, spec.world_size, spec.store
        with spec.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.chdir(spec.cwd)
        os.environ.clear()
        os.environ.update(spec.environment)
        sys.path[:] = spec.import_path
        import torch

        torch.set_num_threads(spec.threads)
        self.device = claim_device(spec.device_type, spec.rank)

    def _join_process_group(self) -> None:
        import torch.distributed as dist
        from torch.distributed import FileStore  # type: ignore[attr-defined]

        if self.world_size > 1 and not dist.is_initialized():
            # torch's default store listens on every interface; a file needs no port.
            store = FileStore(str(self._store), self.world_size)
            dist.init_process_group(
                BACKENDS[self.device.type], store=store, rank=self.rank, world_size=self.world_size
            )

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def _send(self, kind: str, content: object) -> None:
        try:
            with self._sending:
                self._connection.send((kind, content))
        except ConnectionError:
            self._exit_with_driver()

    def _send_heartbeats(self) -> None:
        while True:
            self._send("heartbeat", take_heartbeat(threading.main_thread()))
            time.sleep(self._heartbeat_seconds)

    def _listen(self) -> None:
        try:
            # The parent ends with the driver. Without it, nothing would end this process.
            while os.getppid() == self._parent:
                if self._connection.poll(0.5):
                    kind, payload, spec = self._connection.recv()
                    if kind == "stop":
                        self._stop = True
                        continue
                    if spec:
                        self._stop, self._heartbeat_seconds = spec.stopped, spec.heartbeat_seconds
                    self._requests.put((kind, payload, spec))
        finally:
            self._exit_with_driver()

    def _exit_with_driver(self) -> None:
        os.killpg(0, signal.SIGKILL)
