"""Run long items as Ray Data tasks, in any order, and stream their reports to the driver."""

import contextlib
import itertools
import pickle
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import pyarrow as pa

from isotrain.system.failures import as_failure, pickled
from isotrain.workers.ray.data import WHO, Mailbox, block_of, count_loss, outcomes_of, unpickled


def spread_over_tasks(
    function: object, items: Iterable[Any], receive: Callable[[Any], None], tasks: int
) -> None:
    """If a worker or a node is lost, the items that are in flight start again."""
    payload = pickled(function)

    def spread(batch: pa.Table) -> Iterator[pa.Table]:
        yield from _run(payload, *pickle.loads(batch["pickle"][0].as_py()))

    payloads = ((number, pickled((number, item))) for number, item in enumerate(items))
    in_flight, losses = dict(itertools.islice(payloads, tasks)), 0
    options = {"num_cpus": 1, "max_retries": 0}
    while in_flight:
        with (
            Mailbox() as feed,
            contextlib.closing(outcomes_of(feed, spread, options, ordered=False)) as outcomes,
        ):
            feed.put("items", list(in_flight.values()))
            for result, failure in outcomes:
                if failure is not None:
                    losses = count_loss(failure, losses)
                    break
                finished, report = result
                if finished is None:
                    receive(report)
                    continue
                del in_flight[finished]
                following, losses = dict(itertools.islice(payloads, 1)), 0
                in_flight |= following
                feed.put("items", list(following.values()) if in_flight else [None])


def _run(function: bytes, number: int, item: Any) -> Iterator[pa.Table]:
    """Ray Data streams only what is yielded, so the function works on another thread."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def work() -> None:
        try:
            unpickled(function)(item, lambda report: outcomes.put(((None, report), None)))
            outcomes.put(((number, None), None))
        except BaseException as error:  # A panic in a Rust library is no Exception.
            outcomes.put((None, as_failure(error, WHO)))
        finally:
            outcomes.put(None)

    threading.Thread(target=work, daemon=True).start()
    for outcome in iter(outcomes.get, None):
        yield block_of([cloudpickle.dumps(outcome)])
