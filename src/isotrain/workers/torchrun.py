"""The launcher under torchrun, where every process runs the driver's code and is one worker."""

from __future__ import annotations

import functools
import itertools
import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch

from isotrain.config.layout import Placement
from isotrain.errors import InputError, IsotrainError, RunError
from isotrain.system.failures import as_failure, error_context
from isotrain.system.overrides import environment
from isotrain.workers import group, machine
from isotrain.workers.agreement import require_same_libraries
from isotrain.workers.base import Item, Launcher, Load, Result, Supervision, Worker
from isotrain.workers.in_process import DriverWorker
from isotrain.workers.machine import Hardware
from isotrain.workers.torchrun_world import World

_ITEMS_PER_ROUND_PER_WORKER = 4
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
    def _world(self) -> World:
        if not _worlds:
            given = "cluster_timeout" in self.placement.model_fields_set
            seconds = self.placement.cluster_timeout if given else _SECONDS_TO_MEET
            _worlds.append(World(self._device.type, seconds))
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


_worlds: list[World] = []
