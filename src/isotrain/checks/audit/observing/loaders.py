"""Watch every loop over a DataLoader, cut it short, and in a replay swap its first batches."""

import copy
import itertools
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

from isotrain.checks.audit.observations import Epoch, Fetch
from isotrain.checks.audit.observing.fingerprints import fingerprint
from isotrain.checks.audit.observing.generators import DrawMeter, generators_of, pinned
from isotrain.checks.audit.observing.patching import wrap
from isotrain.checks.audit.observing.progress import Progress
from isotrain.data.indexed import pickled_row

_LISTED_BATCHES = 20_000
_WATCHED_BATCHES = 256
_EVALUATION_HEAD, _EVALUATION_TAIL = 40, 2
_STAND_IN = "isotrain_stand_in"


def watch_loaders(progress: Progress) -> None:
    numbers = itertools.count()

    def iterate(original: Callable[[Any], Any], loader: DataLoader[Any]) -> _Loop:
        return _Loop(progress, Epoch(next(numbers)), loader, original)

    wrap(DataLoader, "__iter__", iterate)


class _Parcel(NamedTuple):
    """A tuple, so that the batch in it can still be pinned."""

    batch: Any
    fetch: Fetch | None


class _Collator:
    """Runs wherever rows are read. It is pickled where loader processes are spawned."""

    def __init__(self, loader: DataLoader[Any], keeps_items: bool) -> None:
        self._collate, self._initialise = loader.collate_fn, loader.worker_init_fn
        self._keeps_items = keeps_items and loader.batch_sampler is not None
        self._batches = 0
        self.meter: DrawMeter | None = None

    def start_process(self, number: int) -> None:
        if self._initialise is not None:
            self._initialise(number)
        process = get_worker_info()
        self.start(process and process.dataset)

    def start(self, dataset: Any) -> None:
        self.meter = DrawMeter(generators_of(dataset=dataset, collate_fn=self._collate))

    def collate(self, rows: Any) -> _Parcel:
        self._batches += 1
        if self._batches > _WATCHED_BATCHES or self.meter is None:
            return _Parcel(self._collate(rows), None)
        items = None
        if self._keeps_items:
            with suppress(Exception):  # Then there is no replay.
                items = [pickled_row(row) for row in rows]
        batch, process = self._collate(rows), get_worker_info()
        number = process.id if process else None
        return _Parcel(batch, Fetch(number, fingerprint(batch), self.meter.read(), items))


class _Batches:
    """Stands in for a batch sampler that has a length."""

    epoch: Epoch

    def __init__(self, progress: Progress, sampler: Any, collator: _Collator) -> None:
        self._progress, self._sampler, self._collator = progress, sampler, collator

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._shortened(self.epoch):
            if self._collator.meter:
                self._collator.meter.reset()  # Workers are meant to share a sampler's draws.
            yield batch

    def _shortened(self, epoch: Epoch) -> Iterator[Any]:
        source = iter(self._sampler)
        listed = [copy.copy(batch) for batch in itertools.islice(source, _LISTED_BATCHES)]
        with suppress(TypeError, ValueError):
            epoch.indices = [[int(index) for index in batch] for batch in listed]
        if type(self._sampler) is BatchSampler and len(listed) < _LISTED_BATCHES:
            epoch.unbatched_rows = _length(self._sampler.sampler) - sum(map(len, listed))
        batches = itertools.chain(listed, source)
        head = math.inf if self._progress.assignment.whole_evaluations else _EVALUATION_HEAD
        for position, batch in enumerate(batches, 1):
            yield batch
            if position >= head and self._progress.feeds_evaluation(epoch):
                break
        # Rows are padded and dropped at an evaluation's end, so it is the middle that goes.
        tail: deque[Any] = deque()
        for batch in batches:
            tail.append(batch)
            if len(tail) > _EVALUATION_TAIL:
                epoch.skipped_rows += len(tail.popleft())
        yield from tail


class _Loop:
    """What the script iterates."""

    def __init__(
        self,
        progress: Progress,
        epoch: Epoch,
        loader: DataLoader[Any],
        iterate: Callable[[Any], Any],
    ) -> None:
        self._progress, self._epoch, self._collate = progress, epoch, loader.collate_fn
        replay = progress.assignment.replay
        self._replayed = deque(replay.batches if replay and replay.epoch == epoch.number else [])
        self._collator: Any
        stand_in, self._collator = vars(loader).get(_STAND_IN) or _stand_in(progress, loader)
        if loader.persistent_workers:
            vars(loader)[_STAND_IN] = stand_in, self._collator
        # A sampler without a length is a plan that the code around it counts on.
        self._may_cut = isinstance(loader.dataset, IterableDataset) or _length(loader) > 0
        if isinstance(stand_in.batch_sampler, _Batches):
            stand_in.batch_sampler.epoch = epoch
            epoch.dataset = _identity(loader.dataset)
        if not loader.num_workers:
            self._collator.start(loader.dataset)
        self._inner = iterate(stand_in)
        progress.loop_draws.reset()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        progress = self._progress
        progress.reading = self._epoch
        if self._may_cut and progress.has_had_its_steps(self._epoch):
            progress.has_cut_an_epoch = True
            raise StopIteration
        progress.step.draws |= progress.loop_draws.read()
        if self._collator.meter:
            self._collator.meter.reset()
        try:
            batch, fetch = next(self._inner)
            if fetch is not None:
                self._epoch.fetches.append(fetch)
            if self._replayed:
                return self._collate([pickle.loads(item) for item in self._replayed.popleft()])
            return batch
        finally:
            progress.loop_draws.reset()


def _stand_in(progress: Progress, loader: DataLoader[Any]) -> tuple[DataLoader[Any], _Collator]:
    """A copy, because a loader's sampler can't be replaced, and the script may look at it."""
    collator = _Collator(loader, keeps_items=progress.assignment.workers > 1 and progress.probing)
    stand_in = copy.copy(loader)
    vars(stand_in).update(collate_fn=collator.collate, worker_init_fn=collator.start_process)
    if _length(loader.batch_sampler) > 0:
        vars(stand_in)["batch_sampler"] = _Batches(progress, loader.batch_sampler, collator)
    return stand_in, collator


def _identity(dataset: Any) -> tuple[int, int] | None:
    try:
        with pinned(generators_of(dataset=dataset)):
            return len(dataset), fingerprint([dataset[0], dataset[len(dataset) // 2]])
    except Exception:
        return None


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0
