"""The launcher under torchrun, where every process runs the driver's code and is one worker."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, cast

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from isotrain.config.layout import Placement
from isotrain.errors import InputError, IsotrainError, RunError
from isotrain.system.failures import as_failure, error_context, first_cause, grace_seconds
from isotrain.system.overrides import environment
from isotrain.workers import group, machine, meeting
from isotrain.workers.agreement import on_host, require_same_libraries
from isotrain.workers.base import Item, Launcher, Load, Result, Supervision, Worker
from isotrain.workers.in_process import DriverWorker
from isotrain.workers.machine import Hardware
from isotrain.workers.watchdog import Board, FolderBoard, watching_peers

_ITEMS_PER_ROUND_PER_WORKER = 4
# A host that lacks a file fails at once. It waits for the others, so that they can name it too.
_PREPARING_GRACE_SECONDS = 30.0
# As in torch. One process of a script may download or preprocess before it calls isotrain.
_SECONDS_TO_MEET = 1800.0


class TorchrunLauncher(Launcher):
    name = "torchrun"
    starts_workers = False

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._workers_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._who = f"Worker {self._rank}"
        self._open_map: Generator[Any, None, None] | None = None
        self.leads = self._rank == 0
        if placement.uses_ray:
            raise InputError(
                "torchrun has already started the workers, so Ray can't. Drop --launcher ray "
                "and --address, or run the command without torchrun."
            )
        if placement.workers not in (None, self._size):
            raise InputError(
                f"--workers is {placement.workers}, but torchrun started {self._size}. "
                "Drop --workers, or change torchrun's --nproc-per-node."
            )

    @contextmanager
    def preparing(self) -> Iterator[None]:
        world, failure = self._world, None
        with world.watched(self.placement.stall_timeout):
            try:
                with error_context(self._who):
                    yield
            except IsotrainError as error:
                failure = error
            world.finish_job(failure, preparing=True)

    @functools.cached_property
    def _device(self) -> torch.device:
        index = int(os.environ.get("LOCAL_RANK", 0))
        return machine.claim_device(self.hardware().device_type, index)

    @functools.cached_property
    def _world(self) -> _World:
        if not _worlds:
            given = "cluster_timeout" in self.placement.model_fields_set
            seconds = self.placement.cluster_timeout if given else _SECONDS_TO_MEET
            _worlds.append(_World(self._device.type, seconds))
        if not _worlds[0].broken:
            require_same_libraries()
        return _worlds[0]

    def __enter__(self) -> Self:
        device_type = self._device.type
        self._cleanup.enter_context(self._world.watched(self.placement.stall_timeout))
        threads = machine.threads_for(self.placement, self._workers_here)
        self._cleanup.enter_context(machine.torch_threads(threads))
        accelerate = machine.accelerate_environment(device_type)
        self._cleanup.enter_context(environment(accelerate))
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._end_map()
        finally:
            super().__exit__(*exception)

    def hardware(self) -> Hardware:
        return machine.local_hardware(self.placement.device, self._workers_here)

    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        self._end_map()
        if self._world.broken:
            raise self._world.broken
        result: Any = None
        failure = None
        try:
            with error_context(self._who):
                result = job(DriverWorker(self._rank, self._size, self._device, supervision))
        except IsotrainError as error:
            failure = error
        self._world.finish_job(failure)
        return self.on_leader(lambda: result)  # type: ignore[no-any-return]

    def on_leader(self, action: Callable[[], Result]) -> Result:
        self._end_map()
        if self._world.broken:  # Collectives no longer work, but the leader must still clean up.
            if self.leads:
                return action()
            raise self._world.broken
        return group.on_first_worker(action, self._world.control)

    def map(self, load: Load[Item, Result], items: Iterable[Item], logs: Path) -> Iterator[Result]:
        self._end_map()
        loaded = functools.cache(lambda: load(self._device))

        def work(share: list[Item]) -> bytes:
            try:
                function = loaded()
                return bytes(cloudpickle.dumps([function(item) for item in share]))
            except Exception as error:
                return bytes(cloudpickle.dumps(as_failure(error, self._who)))

        self._open_map = self._deal(work, items) if self.leads else self._serve(work)
        return self._open_map

    def _deal(
        self, work: Callable[[list[Item]], bytes], items: Iterable[Item]
    ) -> Generator[Any, None, None]:
        """The leader's side of `map`: scatter a round of items, and gather the results."""
        ending: IsotrainError | None = RunError("Worker 0 did not ask for all the results.")
        try:
            source = iter(items)
            while batch := list(itertools.islice(source, self._size * _ITEMS_PER_ROUND_PER_WORKER)):
                shares = [batch[rank :: self._size] for rank in range(self._size)]
                self._world.scatter([cloudpickle.dumps(share) for share in shares])
                answers = [pickle.loads(answer) for answer in self._world.gather(work(shares[0]))]
                for answer in answers:
                    if isinstance(answer, IsotrainError):
                        raise answer
                for index in range(len(batch)):
                    yield answers[index % self._size][index // self._size]
            ending = None
        except Exception as error:
            ending = as_failure(error, self._who)
            raise
        finally:
            self._world.scatter([cloudpickle.dumps(ending)] * self._size)

    def _serve(self, work: Callable[[list[Item]], bytes]) -> Generator[Any, None, None]:
        while isinstance(share := pickle.loads(self._world.scatter(None)), list):
            self._world.gather(work(share))
        if share is not None:
            raise share
        yield from ()

    def _end_map(self) -> None:
        """If the leader left a map unfinished, tell the other workers to stop waiting for items."""
        stream, self._open_map = self._open_map, None
        if stream is not None:
            stream.close()


class _World:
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


_worlds: list[_World] = []
