"""Collectives on torch's default process group. A process with no group counts as a group of 1."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist
from torch import Tensor

from isotrain.system.failures import as_failure

Value = TypeVar("Value")

TIMEOUT = timedelta(days=7)
"""For collectives whose workers are watched for stalls. torch's own limit can't tell a worker that
is stuck from one that is copying or uploading, and names neither."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def lift_timeout() -> None:
    if world_size() > 1 and dist.group.WORLD is not None:
        dist.group.WORLD.set_timeout(TIMEOUT)


def sum_in_place(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gather(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Every worker's `value`, in rank order, on every worker."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=group)
    return values


def on_every_worker(
    action: Callable[[], Value], group: dist.ProcessGroup | None = None
) -> list[Value]:
    """Run `action` on every worker and gather the results. If it fails on any, all raise."""
    return _run_and_share(action, lambda outcome: gather(outcome, group))


def on_first_worker(action: Callable[[], Value], group: dist.ProcessGroup | None = None) -> Value:
    """Run `action` on rank 0 only. Every worker returns its result, or raises its exception."""

    def broadcast(outcome: bytes) -> list[bytes]:
        box = [outcome]
        dist.broadcast_object_list(box, src=0, group=group)
        return box

    result: Value = _run_and_share(action if rank() == 0 else lambda: None, broadcast)[0]
    return result


def _run_and_share(action: Callable[[], Any], share: Callable[[bytes], list[bytes]]) -> list[Any]:
    """A worker whose action fails still calls `share`, so that the others don't wait for ever."""
    if world_size() == 1:
        return [action()]
    try:
        own = action()
        outcome = cloudpickle.dumps((own, None))
    except BaseException as error:
        share(cloudpickle.dumps((None, _picklable(error))))
        raise
    results = []
    for index, payload in enumerate(share(outcome)):
        result, failure = (own, None) if index == rank() else pickle.loads(payload)
        if failure is not None:
            raise failure
        results.append(result)
    return results


def _picklable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return as_failure(error, f"Worker {rank()}")
    return copy
