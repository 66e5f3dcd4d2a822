"""Map a function over a stream of the driver's items with Ray Data."""

import asyncio
import contextlib
import functools
import itertools
import pickle
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Self

import cloudpickle
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from isotrain.errors import IsotrainError
from isotrain.system.failures import as_failure, pickled
from isotrain.workers.machine import claim_device
from isotrain.workers.ray.connection import fetch, on_node, worker_lost
from isotrain.workers.ray.spec import WorkerShape

_ITEMS_AHEAD_PER_WORKER = 4
_MOST_LOSSES_IN_A_ROW = 3
WHO = "A Ray Data worker"

Stream = Generator[Any, None, None]


class Mailbox:
    """Named queues on the driver's node. It can be pickled."""

    def __init__(self) -> None:
        actor: Any = ray.remote(_Queues)
        self._queues = actor.options(**on_node()).remote()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # After a failure, Ray Data's actors would hold their GPUs until garbage collection.
        with contextlib.suppress(ray.exceptions.RayError):
            for actor in self.drain("actors"):
                ray.kill(actor)
        ray.kill(self._queues)

    def register_this_actor(self) -> None:
        """Have the calling actor killed when the mailbox closes."""
        self.put("actors", [ray.get_runtime_context().current_actor])

    def put(self, name: str, items: list[Any]) -> None:
        fetch(self._queues.put.remote(name, items))

    def get(self, name: str) -> Any:
        return ray.get(self._queues.get.remote(name))

    def drain(self, name: str) -> list[Any]:
        return list(fetch(self._queues.drain.remote(name)))


class _Queues:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, name: str, items: list[Any]) -> None:
        for item in items:
            self._queues[name].put_nowait(item)

    async def get(self, name: str) -> Any:
        return await self._queues[name].get()

    async def drain(self, name: str) -> list[Any]:
        return [self._queues[name].get_nowait() for _ in range(self._queues[name].qsize())]


def stream_through_actors(
    load: object, items: Iterable[Any], shape: WorkerShape, workers: int
) -> Stream:
    options = functools.partial(_actor_options, shape, workers, pickled(load))
    return _stream(items, workers, _ItemActor, options)


def stream_through_tasks(function: object, items: Iterable[Any], tasks: int) -> Stream:
    payload = pickled(function)

    def preprocess(batch: pa.Table) -> pa.Table:
        return _apply(lambda item: unpickled(payload)(item), batch)

    return _stream(items, tasks, preprocess, lambda _: {"num_cpus": 1, "max_retries": 0})


def count_loss(failure: Exception, losses: int) -> int:
    """Raise `failure`, unless a worker was lost and it is worth trying again."""
    if not isinstance(failure, ray.exceptions.RayError):
        raise failure
    if losses + 1 == _MOST_LOSSES_IN_A_ROW:
        raise worker_lost(f"Ray says: {failure}", WHO) from failure
    return losses + 1


def _stream(
    items: Iterable[Any], workers: int, function: Any, options: Callable[[Mailbox], dict[str, Any]]
) -> Stream:
    """Keep a few items in flight, and send them again if a worker or a node is lost.

    Ray's own retries are off: they have no limit, and would read the feed a second time.
    """
    payloads = itertools.chain(map(pickled, items), [None])
    in_flight = deque(itertools.islice(payloads, workers * _ITEMS_AHEAD_PER_WORKER))
    losses = 0
    while in_flight[0] is not None:
        with (
            Mailbox() as feed,
            contextlib.closing(outcomes_of(feed, function, options(feed))) as outcomes,
        ):
            feed.put("items", list(in_flight))
            for result, failure in outcomes:
                if failure is not None:
                    losses = count_loss(failure, losses)
                    break
                losses = 0
                in_flight.popleft()
                following = list(itertools.islice(payloads, 1))
                in_flight.extend(following)
                feed.put("items", following)
                yield result


def outcomes_of(
    feed: Mailbox, function: Any, options: dict[str, Any], *, ordered: bool = True
) -> Stream:
    """Yield (result, failure) for each pickled item in `feed`. Each item is a one-row block."""
    # Ray deprecates the remote arguments, but has no other way yet to limit retries.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        source = ray.data.read_datasource(
            _Feed(feed), override_num_blocks=1, ray_remote_args=on_node() | {"max_retries": 0}
        )
        context = source.context  # The dataset's own copy, so the user's settings don't change.
        context.target_max_block_size = 1  # Pass each row on without waiting for more.
        context.execution_no_progress_timeout_s = -1  # The driver may be the slow one.
        context.execution_options.preserve_order, context.enable_progress_bars = ordered, False
        mapped = source.map_batches(function, batch_size=1, batch_format="pyarrow", **options)
    batch: Any
    try:
        for batch in mapped.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield from map(pickle.loads, batch["pickle"].to_pylist())
    except ray.exceptions.RayError as error:
        yield None, error


@contextlib.contextmanager
def idle_warning_ignored() -> Iterator[None]:
    """Hide Ray's false warning that actors will idle. It counts our stream as a single input."""
    warnings.filterwarnings("ignore", r"The minimum number of .*MapBatches\(_ItemActor\)")
    added = warnings.filters[0]
    try:
        yield
    finally:
        # `catch_warnings` would also drop the filters that other code has added meanwhile.
        warnings.filters = [other for other in warnings.filters if other != added]


def _actor_options(
    shape: WorkerShape, workers: int, load: bytes, mailbox: Mailbox
) -> dict[str, Any]:
    return {
        "fn_constructor_args": (load, shape, mailbox),
        "compute": ray.data.ActorPoolStrategy(size=workers),
        "num_cpus": shape.cpus,
        "num_gpus": shape.resources.get("GPU"),
        "max_restarts": 0,
        "max_task_retries": 0,
    }


class _Feed(ray.data.Datasource):
    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mailbox = mailbox

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        mailbox = self._mailbox

        def read() -> Iterator[pa.Table]:
            while (payload := mailbox.get("items")) is not None:
                yield block_of([payload])

        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown)]


class _ItemActor:
    """Calls `load` once. Its error is raised at the first item, as Ray retries a constructor."""

    def __init__(self, load: bytes, shape: WorkerShape, mailbox: Mailbox) -> None:
        import torch

        mailbox.register_this_actor()
        self._failure: IsotrainError | None = None
        try:
            torch.set_num_threads(shape.threads)
            self._function = pickle.loads(load)(claim_device(shape.device_type, 0))
        except Exception as error:
            self._failure = as_failure(error, WHO)

    def _call(self, argument: Any) -> Any:
        if self._failure:
            raise self._failure
        return self._function(argument)

    def __call__(self, batch: pa.Table) -> pa.Table:
        return _apply(self._call, batch)


def _apply(function: Callable[[Any], Any], batch: pa.Table) -> pa.Table:
    """Return errors as values, so that the driver raises the first one in the items' order."""
    outcomes = []
    for payload in batch["pickle"].to_pylist():
        try:
            outcomes.append(cloudpickle.dumps((function(pickle.loads(payload)), None)))
        except Exception as error:
            outcomes.append(cloudpickle.dumps((None, as_failure(error, WHO))))
    return block_of(outcomes)


def block_of(payloads: list[bytes]) -> pa.Table:
    return pa.table({"pickle": pa.array(payloads, pa.large_binary())})


@functools.lru_cache(maxsize=1)
def unpickled(payload: bytes) -> Any:
    return pickle.loads(payload)
