"""Find the `CurrentWorker` for the calling code, however that code was started."""

import atexit
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from isotrain.config.layout import Placement
from isotrain.data.indexed import IndexedRows
from isotrain.errors import InputError
from isotrain.user_loop.base import CurrentWorker, Location, describe_report, plain_metrics
from isotrain.workers.launchers import open_launcher, under_torchrun
from isotrain.workers.machine import accelerate_environment, claim_device, local_hardware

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


def keeps_reports() -> bool:
    """Whether `launch` or Ray Train stores what the caller reports."""
    return not isinstance(current_worker(), _Unmanaged)


@contextmanager
def as_current_worker(worker: CurrentWorker) -> Iterator[None]:
    _launched.append(worker)
    try:
        yield
    finally:
        _launched.pop()


class _Unmanaged(CurrentWorker):
    """A process outside `launch` and Ray Train. It prints reports and stores no checkpoints."""

    def __init__(self) -> None:
        self.rank, self.world_size, index = 0, 1, 0
        device_type = local_hardware("auto", 1).device_type
        if under_torchrun():
            # The script is a worker until it exits. It then tells the others, which may go on.
            launcher = open_launcher(Placement()).__enter__()
            atexit.register(launcher.__exit__, None, None, None)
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
