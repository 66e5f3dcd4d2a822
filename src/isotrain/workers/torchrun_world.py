"""What joins torchrun's processes: their store, their groups, and how they end a job together."""

from __future__ import annotations

import atexit
import os
import pickle
import time
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import cloudpickle
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from isotrain.errors import IsotrainError, RunError
from isotrain.system.failures import first_cause, grace_seconds
from isotrain.workers import group, machine, meeting
from isotrain.workers.agreement import on_host
from isotrain.workers.watchdog import Board, FolderBoard, watching_peers

# A host that lacks a file fails at once. It waits for the others, so that they can name it too.
_PREPARING_GRACE_SECONDS = 30.0


class World:
    """The processes that torchrun started. Every launcher in a script shares one of these."""

    def __init__(self, device_type: str, seconds_to_meet: float) -> None:
        self.broken: IsotrainError | None = None
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._jobs = self._watches = 0
        store: Any = self._open_store(seconds_to_meet)  # torch's stubs lack `path` and `clone`.
        self._store = meeting.fresh_store(store, self._rank, self._size, seconds_to_meet)
        if not hasattr(store, "path"):
            meeting.choose_interface(self._store, self._rank, self._size, os.environ["MASTER_ADDR"])
        # A connection of its own, because a store's client serves one call at a time.
        self._board: Board = (
            FolderBoard(Path(store.path).with_name("isotrain-heartbeats"))
            if hasattr(store, "path")
            else cast(Any, self._store).clone()
        )
        if not dist.is_initialized():
            dist.init_process_group(
                machine.BACKENDS[device_type],
                store=PrefixStore("group", self._store),
                rank=self._rank,
                world_size=self._size,
            )
            atexit.register(self._close)
        # The other workers wait for as long as the leader (rank 0) tokenises or exports.
        self.control = dist.new_group(backend="gloo", timeout=group.TIMEOUT)

    def watched(self, timeout: float | None) -> AbstractContextManager[None]:
        """Call this on all workers. In its block, a stall makes the process exit."""
        self._watches += 1
        name = f"heartbeat-{self._watches}"
        return watching_peers(self._board, name, self._rank, self._size, timeout)

    def scatter(self, payloads: list[bytes] | None) -> bytes:
        box: list[Any] = [None]
        dist.scatter_object_list(box, payloads, src=0, group=self.control)
        return bytes(box[0])

    def gather(self, payload: bytes) -> list[bytes]:
        box: list[Any] | None = [None] * self._size if self._rank == 0 else None
        dist.gather_object(payload, box, dst=0, group=self.control)
        return box or []

    def finish_job(self, failure: IsotrainError | None, *, preparing: bool = False) -> None:
        """Wait for every worker to end the job, and raise the first failure if there was one.

        This uses the store, since the peers of a failed worker may be stuck in a collective.
        That collective fails when the worker exits, and they then raise its error, not their own.
        """
        try:
            self._finish_job(failure, preparing=preparing)
        except dist.DistError as error:
            lost = f"Worker {self._rank} lost contact with worker 0. See the output on its host."
            self.broken = RunError(f"{lost}\n{failure or ''}".rstrip())
            raise self.broken from error

    def _finish_job(self, failure: IsotrainError | None, *, preparing: bool) -> None:
        self._jobs += 1
        store = PrefixStore(f"job-{self._jobs}", self._store)
        if failure is not None:
            posted = on_host(failure) if preparing else failure
            store.set(f"failure-{store.add('failures', 1)}", cloudpickle.dumps(posted))
        store.set(f"ended-{self._rank}", "")
        everyone = [f"ended-{rank}" for rank in range(self._size)]
        noticed = None
        while not (all_ended := store.check(everyone)):
            if store.check(["failure-1"]):
                noticed = noticed or time.monotonic()
                first = pickle.loads(store.get("failure-1"))
                grace = _PREPARING_GRACE_SECONDS if preparing else grace_seconds(first)
                if time.monotonic() - noticed > grace:
                    store.set("abandoned", "")
                    break
            time.sleep(0.02)
        count = store.add("failures", 0)
        if count:
            cause = first_cause([pickle.loads(store.get(f"failure-{n + 1}")) for n in range(count)])
            if not all_ended or store.check(["abandoned"]):
                self.broken = cause
            else:  # The store may be in worker 0's process, which must outlive the others' reads.
                group.gather(None, self.control)
            if preparing and failure is not None and count == self._size:
                raise failure  # No host is to blame.
            raise failure if failure is not None and str(failure) == str(cause) else cause

    def _open_store(self, seconds: float) -> Store:
        # On one node, use a file store, which opens no port. torchrun's error file shows where:
        # it is in <a folder for this attempt on this node>/<local rank>/.
        error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        if os.environ.get("LOCAL_WORLD_SIZE") == str(self._size) and error_file.is_absolute():
            for name, value in machine.LOOPBACK_COLLECTIVES.items():
                os.environ.setdefault(name, value)  # Kept, for the groups that are made later.
            if error_file.parent.is_dir() and error_file.parent.name == str(self._rank):
                return FileStore(str(error_file.parent.parent / "isotrain-store"))
        try:
            store: Store = next(rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]
        except dist.DistError as error:
            raise meeting.not_started("A worker", seconds) from error
        store.set_timeout(group.TIMEOUT)
        return store

    def _close(self) -> None:
        if dist.is_initialized() and not self.broken:
            dist.destroy_process_group()
