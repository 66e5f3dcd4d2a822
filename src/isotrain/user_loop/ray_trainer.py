"""The current worker inside a `TorchTrainer` that the user started."""

import functools
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray.train

from isotrain.data.indexed import IndexedRows
from isotrain.errors import InputError
from isotrain.system.scratch import scratch_folder
from isotrain.user_loop.base import CurrentWorker, Location, plain_metrics
from isotrain.workers.machine import accelerate_environment
from isotrain.workers.sharing import indexed_together


def trainer_worker() -> CurrentWorker | None:
    """The current worker, or None if this process is not a Ray Train worker."""
    try:
        context = ray.train.get_context()
    except RuntimeError:
        return None
    return _worker(context.get_experiment_name(), context.get_world_rank())


@functools.lru_cache(maxsize=1)
def _worker(run: str, rank: int) -> CurrentWorker:
    return _TrainerWorker()


class _TrainerWorker(CurrentWorker):
    def __init__(self) -> None:
        from ray.train.torch import get_device

        context = ray.train.get_context()
        self.rank, self.world_size = context.get_world_rank(), context.get_world_size()
        self.device = get_device()
        os.environ.update(accelerate_environment(self.device.type))  # Ends with Ray's process.
        self._datasets: dict[str, IndexedRows] = {}
        self._downloads = ExitStack()

    def report(self, metrics: Mapping[str, Any], checkpoint: Location | None = None) -> None:
        folder = None if checkpoint is None else ray.train.Checkpoint.from_directory(checkpoint)
        ray.train.report(plain_metrics(metrics), folder)

    def latest_checkpoint(self) -> Path | None:
        checkpoint = ray.train.get_checkpoint()
        if checkpoint is None:
            return None
        if checkpoint.filesystem.type_name == "local":
            return Path(checkpoint.path)
        return Path(checkpoint.to_directory(self._downloads.enter_context(scratch_folder())))

    def dataset(self, name: str) -> IndexedRows:
        if name not in self._datasets:
            try:
                source = ray.train.get_dataset_shard(name)
            except KeyError:
                raise InputError(
                    f"There is no dataset called {name!r}. Give TorchTrainer "
                    f"datasets={{{name!r}: ...}}."
                ) from None
            self._datasets[name] = indexed_together(source, f"the dataset {name!r}")
        return self._datasets[name]
