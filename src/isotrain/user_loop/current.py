"""What a user's function sees of the worker that it runs on, wherever that is."""

import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain.config.layout import Placement
from isotrain.data.indexed import IndexedRows
from isotrain.errors import InputError
from isotrain.user_loop.shards import shard, stacked
from isotrain.workers.launchers import open_launcher, under_torchrun
from isotrain.workers.launchers.machine import accelerate_environment, claim_device, local_hardware

Location = str | os.PathLike[str]


class CurrentWorker(ABC):
    rank: int
    world_size: int
    device: torch.device

    @abstractmethod
    def report(self, metrics: Mapping[str, Any], checkpoint: Location | None = None) -> None:
        """Record rank 0's `metrics`. Every worker must call this together.

        `checkpoint` is a local folder. The files of all workers that give one are merged and
        stored, and the folder may be deleted as soon as this returns.
        """

    @abstractmethod
    def latest_checkpoint(self) -> Path | None:
        """A local folder to resume from, to be read only. The history goes on from its report."""

    @abstractmethod
    def dataset(self, name: str) -> IndexedRows:
        """The whole of a dataset that was given by name, in its own order."""

    def batches(self, name: str, batch_size: int) -> Iterator[Any]:
        """One pass over this worker's share of a dataset, as dicts of tensors on its device.

        Each row goes to exactly one worker, and all workers get the same number of batches.
        """
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size can't be {batch_size!r}: give a whole number above 0.")
        rows = self.dataset(name)
        return (
            # An empty batch takes its columns from the first row.
            stacked([rows[row] for row in batch or [0]], self.device, name, keep=len(batch))
            for batch in shard(len(rows), batch_size, self.rank, self.world_size)
        )


_launched: list[CurrentWorker] = []


def current_worker() -> CurrentWorker:
    """The caller's worker: in `launch`, in a Ray `TorchTrainer`, under torchrun, or alone."""
    if _launched:
        return _launched[-1]
    if "ray.train" in sys.modules:
        from isotrain.user_loop.ray_trainer import trainer_worker

        if worker := trainer_worker():
            return worker
    return _unmanaged()


def inside_launch() -> bool:
    return bool(_launched)


@contextmanager
def as_current_worker(worker: CurrentWorker) -> Iterator[None]:
    _launched.append(worker)
    try:
        yield
    finally:
        _launched.pop()


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """With tensors and arrays as numbers and lists, so that JSON can hold them."""
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"report takes a dict such as {{'loss': 0.5}}, not a {type(metrics).__name__}."
        )
    return {str(name): _plain(value, str(name)) for name, value in metrics.items()}


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _plain(value.item() if np.prod(value.shape) == 1 else value.tolist(), name)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"The metric {name!r} holds a {type(value).__name__}. Report numbers, text and tensors, "
        "or lists and dicts of them."
    )


class _Unmanaged(CurrentWorker):
    """A process that nothing supervises. Reports are printed, and there is nowhere to keep them."""

    def __init__(self) -> None:
        self.rank, self.world_size, index = 0, 1, 0
        device_type = local_hardware("auto", 1).device_type
        if under_torchrun():
            # Left open: the process group is to last as long as the script does.
            self._launcher = open_launcher(Placement()).__enter__()
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
            self.rank, self.world_size, index = (int(os.environ.get(name, 0)) for name in names)
        elif torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()
            self.world_size = torch.distributed.get_world_size()
            index = int(os.environ.get("LOCAL_RANK", 0))
            os.environ.update(accelerate_environment(device_type))
        self.device = claim_device(device_type, index)
        self._warned = False

    def report(self, metrics: Mapping[str, Any], checkpoint: Location | None = None) -> None:
        from isotrain.user_loop.driver import describe_report

        line = describe_report(plain_metrics(metrics))
        if self.rank == 0:
            print(line, file=sys.stderr)
        if checkpoint is not None and self.rank == 0 and not self._warned:
            self._warned = True
            print(
                f"The checkpoint {checkpoint} is not copied anywhere. To have checkpoints kept "
                "and resumed from, run this code through isotrain.launch(..., output_dir=...).",
                file=sys.stderr,
            )

    def latest_checkpoint(self) -> None:
        return None

    def dataset(self, name: str) -> IndexedRows:
        raise InputError(
            f"There is no dataset called {name!r}, since this code was not started by "
            f"isotrain.launch. Run it as isotrain.launch(function, datasets={{{name!r}: ...}})."
        )


_unmanaged = functools.cache(_Unmanaged)
