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

from isotrain.checks.audit.hooks.fingerprints import fingerprint
from isotrain.checks.audit.hooks.generators import DrawTracker, fixed_state, generators_of
from isotrain.checks.audit.hooks.patching import wrap
from isotrain.checks.audit.hooks.state import WorkerState
from isotrain.checks.audit.observations import Epoch, Fetch
from isotrain.data.indexed import pickled_row

_LISTED_BATCHES = 20_000
_WATCHED_BATCHES = 256
_EVALUATION_HEAD, _EVALUATION_TAIL = 40, 2
_COPY = "isotrain_watched_copy"


def watch_loaders(state: WorkerState) -> None:
    numbers = itertools.count()

    def iterate(original: Callable[[Any], Any], loader: DataLoader[Any]) -> _LoaderIterator:
        return _LoaderIterator(state, Epoch(next(numbers)), loader, original)

    wrap(DataLoader, "__iter__", iterate)


class _WatchedBatch(NamedTuple):
    """A tuple, so that a DataLoader with `pin_memory` still finds the batch inside it."""

    batch: Any
    fetch: Fetch | None


class _Collator:
    """Wraps `collate_fn` to record each batch. It is pickled for spawned loader processes."""

    def __init__(self, loader: DataLoader[Any], keeps_items: bool) -> None:
        self._collate, self._initialise = loader.collate_fn, loader.worker_init_fn
        self._keeps_items = keeps_items and loader.batch_sampler is not None
        self._batches = 0
        self.tracker: DrawTracker | None = None

    def start_process(self, number: int) -> None:
        if self._initialise is not None:
            self._initialise(number)
        process = get_worker_info()
        self.start(process and process.dataset)

    def start(self, dataset: Any) -> None:
        self.tracker = DrawTracker(generators_of(dataset=dataset, collate_fn=self._collate))

    def collate(self, rows: Any) -> _WatchedBatch:
        self._batches += 1
        if self._batches > _WATCHED_BATCHES or self.tracker is None:
            return _WatchedBatch(self._collate(rows), None)
        items = None
        if self._keeps_items:
            with suppress(Exception):  # Rows that can't be pickled only rule out a replay.
                items = [pickled_row(row) for row in rows]
        batch, process = self._collate(rows), get_worker_info()
        number = process.id if process else None
        return _WatchedBatch(batch, Fetch(number, fingerprint(batch), self.tracker.read(), items))


class _ShortenedSampler:
    """Wraps a batch sampler that has a length, to record its indices and shorten evaluations."""

    epoch: Epoch

    def __init__(self, state: WorkerState, sampler: Any, collator: _Collator) -> None:
        self._state, self._sampler, self._collator = state, sampler, collator

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._shortened(self.epoch):
            if self._collator.tracker:
                self._collator.tracker.reset()  # Workers are meant to share a sampler's draws.
            yield batch

    def _shortened(self, epoch: Epoch) -> Iterator[Any]:
        source = iter(self._sampler)
        listed = [copy.copy(batch) for batch in itertools.islice(source, _LISTED_BATCHES)]
        with suppress(TypeError, ValueError):
            epoch.indices = [[int(index) for index in batch] for batch in listed]
        if type(self._sampler) is BatchSampler and len(listed) < _LISTED_BATCHES:
            epoch.unbatched_rows = _length(self._sampler.sampler) - sum(map(len, listed))
        batches = itertools.chain(listed, source)
        head = math.inf if self._state.spec.whole_evaluations else _EVALUATION_HEAD
        for position, batch in enumerate(batches, 1):
            yield batch
            if position >= head and self._state.feeds_evaluation(epoch):
                break
        # Skip the middle of an evaluation, because padding and dropping happen at its end.
        tail: deque[Any] = deque()
        for batch in batches:
            tail.append(batch)
            if len(tail) > _EVALUATION_TAIL:
                epoch.skipped_rows += len(tail.popleft())
        yield from tail


class _LoaderIterator:
    """What `iter(loader)` returns to the script. It ends a training epoch early."""

    def __init__(
        self,
        state: WorkerState,
        epoch: Epoch,
        loader: DataLoader[Any],
        iterate: Callable[[Any], Any],
    ) -> None:
        self._state, self._epoch, self._collate = state, epoch, loader.collate_fn
        replay = state.spec.replay
        self._replayed = deque(replay.batches if replay and replay.epoch == epoch.number else [])
        self._collator: Any
        watched, self._collator = vars(loader).get(_COPY) or _watched_copy(state, loader)
        if loader.persistent_workers:
            vars(loader)[_COPY] = watched, self._collator
        # Don't cut a sampler without a length: the script may rely on getting all its batches.
        self._may_cut = isinstance(loader.dataset, IterableDataset) or _length(loader) > 0
        if isinstance(watched.batch_sampler, _ShortenedSampler):
            watched.batch_sampler.epoch = epoch
            epoch.dataset = _identity(loader.dataset)
        if not loader.num_workers:
            self._collator.start(loader.dataset)
        self._inner = iterate(watched)
        state.loop_draws.reset()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        state = self._state
        state.current_epoch = self._epoch
        if self._may_cut and state.should_cut(self._epoch):
            state.has_cut_an_epoch = True
            raise StopIteration
        state.step.draws |= state.loop_draws.read()
        if self._collator.tracker:
            self._collator.tracker.reset()
        try:
            batch, fetch = next(self._inner)
            if fetch is not None:
                self._epoch.fetches.append(fetch)
            if self._replayed:
                return self._collate([pickle.loads(item) for item in self._replayed.popleft()])
            return batch
        finally:
            state.loop_draws.reset()


def _watched_copy(state: WorkerState, loader: DataLoader[Any]) -> tuple[DataLoader[Any], _Collator]:
    """Patch a copy, because a DataLoader's sampler is read-only and the script may inspect it."""
    collator = _Collator(loader, keeps_items=state.spec.workers > 1 and state.probing)
    watched = copy.copy(loader)
    vars(watched).update(collate_fn=collator.collate, worker_init_fn=collator.start_process)
    if _length(loader.batch_sampler) > 0:
        vars(watched)["batch_sampler"] = _ShortenedSampler(state, loader.batch_sampler, collator)
    return watched, collator


def _identity(dataset: Any) -> tuple[int, int] | None:
    try:
        with fixed_state(generators_of(dataset=dataset)):
            return len(dataset), fingerprint([dataset[0], dataset[len(dataset) // 2]])
    except Exception:
        return None


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0
