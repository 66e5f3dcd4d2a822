"""Read any rows in any order, or evaluate each row once, through a user's DataLoader."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.engine.step import in_order
from isotrain.errors import InputError
from isotrain.integrations.row_sample import RowSample, sample_rows
from isotrain.workers import group
from isotrain.workloads.base import Split
from isotrain.workloads.custom.dataset import DatasetExamples

_PLAIN = "DataLoader(dataset, batch_size=..., shuffle=...)"


class RowReader:
    """Uses the loader's dataset, collate function and process settings, but not its sampler."""

    def __init__(self, loader: Any, seed: int, name: Split = "eval_data") -> None:
        _require_plain(loader)
        self._loader, self._seed = loader, seed
        self._seeded = DatasetExamples(loader.dataset, name, seed, loader.collate_fn)
        self.rows = len(loader.dataset)
        self.batch_size: int = loader.batch_size
        self.shuffles = isinstance(loader.sampler, RandomSampler)

    def read(self, epoch: int, batches: Iterable[Sequence[int]]) -> Iterator[Any]:
        """Collate each list of rows, reading ahead if the loader has processes."""
        loader = self._loader
        options = ["num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"]
        return iter(
            DataLoader(
                _Epoch(self._seeded, epoch),
                batch_sampler=batches,  # type: ignore[arg-type]
                collate_fn=loader.collate_fn,
                pin_memory=loader.pin_memory and torch.cuda.is_available(),
                timeout=loader.timeout,
                **{name: getattr(loader, name) for name in options},
            )
        )

    def read_now(self, epoch: int, rows: Sequence[int]) -> Any:
        return self._loader.collate_fn([self._seeded.row(row, epoch) for row in rows])

    def sample(self) -> RowSample:
        """Fingerprint the rows, in a loader process if they are meant to be read in one."""
        loader = self._loader
        with generators_restored():
            (sample,) = DataLoader(
                _Sampling(self._seeded, 0),
                batch_size=None,
                sampler=[0],
                num_workers=min(loader.num_workers, 1),
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
            )
        return cast(RowSample, sample)

    @property
    def batches_in_order(self) -> int:
        return -(-self.rows // self.batch_size)

    def rows_in_order(self, index: int) -> list[int]:
        """The rows of batch `index` in a single process that doesn't shuffle."""
        return list(range(self.rows)[index * self.batch_size : (index + 1) * self.batch_size])

    def own_evaluation(self, limit: int | None = None) -> Iterator[tuple[int, Any, int]]:
        """Yield the index, the batch and the row count of each of this worker's batches."""
        own = range(self.batches_in_order)[:limit][group.rank() :: group.world_size()]
        batches = self.read(0, map(self.rows_in_order, own))
        for index, batch in zip(own, batches, strict=False):
            seed_everything(self._seed, "evaluation", index)
            yield index, batch, len(self.rows_in_order(index))


@dataclass(frozen=True)
class _Epoch(torch.utils.data.Dataset[Any]):
    """One epoch's rows. Each row seeds the generators, so random collation is repeatable too."""

    rows: DatasetExamples
    epoch: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.rows.row(row, self.epoch)


class _Sampling(_Epoch):
    def __getitem__(self, _: int) -> RowSample:
        return sample_rows(self.rows)


def _require_plain(loader: Any) -> None:
    if hasattr(loader, "base_dataloader"):
        raise InputError(
            "This DataLoader went through accelerator.prepare, which repeats rows to fill the "
            "workers' last batches. Leave it out of prepare: isotrain assigns its rows to workers."
        )
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"isotrain needs a {_PLAIN}, not a {type(loader).__name__}. For a dataset given to "
            "isotrain.launch, such as a Ray Dataset, wrap current_worker().dataset(name) in one."
        )
    dataset: Any = loader.dataset
    sampler: Any = loader.sampler
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"The dataset is a stream ({type(dataset).__name__}), so its rows can't be chosen by "
            "position. Give it to isotrain.launch(datasets={name: ...}), which stores it, and use "
            "current_worker().dataset(name)."
        )
    if not len(dataset):
        raise InputError("The dataset has no rows.")
    if loader.drop_last:
        raise InputError(
            "drop_last=True would leave rows out. Remove it: the last step of an epoch is "
            "short, and its loss is weighted to match."
        )
    plain = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and not sampler.replacement
    )
    if loader.batch_size is None or not plain or len(sampler) != len(dataset):
        raise InputError(
            "This DataLoader has a sampler of its own or no batch_size, but isotrain must choose "
            f"the rows to be the same on any number of workers. Use {_PLAIN}, over a "
            "torch.utils.data.Subset if some rows are to be left out or repeated."
        )


def measure_all(reader: RowReader, measure: Callable[[Any, int], Any]) -> list[Any]:
    """`measure(batch, rows)` must not call a collective: some workers get fewer batches."""
    with generators_restored():
        own = {
            index: send_to_device(measure(batch, rows), "cpu")
            for index, batch, rows in reader.own_evaluation()
        }
    return in_order(group.gather(own))


def weighted_mean(means_and_weights: Iterable[tuple[Any, float]]) -> float:
    """Skip entries of weight 0, since a mean over no targets is NaN."""
    counted = [(float(mean), weight) for mean, weight in means_and_weights if weight]
    weights = sum(weight for _, weight in counted)
    return sum(mean * weight for mean, weight in counted) / weights if counted else math.nan
