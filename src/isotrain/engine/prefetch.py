"""Read batches in other processes, ahead of the worker that needs them."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader

from isotrain.engine.order import Draw
from isotrain.errors import IsotrainError
from isotrain.system.failures import as_failure


class Prefetcher:
    """The loader processes begin at the first call of `start`, and live until `close`."""

    def __init__(self, read: Callable[[Draw], Any], processes: int) -> None:
        self._read, self._processes = read, processes
        self._sampler = _RefillableSampler()
        self._loader: DataLoader[Any] | None = None
        self._batches: Iterator[Any] = iter(())

    def start(self, draws: Iterator[Draw]) -> None:
        """Begin reading `draws`, and drop whatever was read ahead before."""
        self._sampler.draws = draws
        if self._loader is None:
            self._loader = DataLoader(
                BatchReader(self._read),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._sampler,
                num_workers=self._processes,
                collate_fn=_unchanged,
                worker_init_fn=_leave_interrupts_to_the_driver,
                generator=torch.Generator(),
                persistent_workers=True,
            )
        self._batches = iter(self._loader)

    def take(self) -> Any:
        batch = next(self._batches)
        if isinstance(batch, IsotrainError):
            raise batch
        return batch

    def close(self) -> None:
        # torch ends the processes when the last reference to them is dropped.
        self._loader, self._batches, self._sampler.draws = None, iter(()), iter(())


class BatchReader:
    """The dataset in a loader process. It returns errors, as torch would rewrap a raised one."""

    def __init__(self, read: Callable[[Draw], Any] | bytes) -> None:
        self._read = pickle.loads(read) if isinstance(read, bytes) else read

    def __getitem__(self, draw: Draw) -> Any:
        try:
            return self._read(draw)
        except IsotrainError as failure:
            return as_failure(failure, "A loader process")

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned processes get this by pickle, which can't handle a lambda or a notebook's class.
        return BatchReader, (cloudpickle.dumps(self._read),)


class _RefillableSampler:
    """A DataLoader's sampler can't be replaced, so this one is given new draws instead."""

    draws: Iterator[Draw] = iter(())

    def __iter__(self) -> Iterator[Draw]:
        return self.draws


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_interrupts_to_the_driver(_loader: int) -> None:
    """The worker needs its batches until it has saved. Only its own SIGTERM ends a loader."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # Elsewhere, Python can't tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from, args=(os.getppid(),), daemon=True).start()


def _exit_on_sigterm_from(worker: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != worker:
        pass
    os._exit(0)
