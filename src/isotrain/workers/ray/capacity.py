"""Count the workers that fit on a cluster. Ray's totals include busy and recently dead nodes."""

import threading
import time
from collections.abc import Iterable
from typing import Self

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from isotrain.errors import InputError, StoppedError
from isotrain.workers.ray.connection import fetch, on_node
from isotrain.workers.ray.spec import WorkerShape

_SETTLE_SECONDS = 3.0


class Slots:
    """One placement group for each wanted worker. Pending groups make an autoscaler add nodes."""

    def __init__(self, shape: WorkerShape, count: int) -> None:
        self._groups = [placement_group([shape.resources]) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for group in self._groups:
            remove_placement_group(group)

    def granted(self) -> int:
        return sum(placement_group_table(group)["state"] == "CREATED" for group in self._groups)


def wait_for_workers(
    shape: WorkerShape, fewest: int, most: int, timeout: float, stop: threading.Event | None = None
) -> int:
    """Wait until at least `fewest` workers fit and the number has stopped rising, and return it."""
    started = changed = time.monotonic()
    granted = 0
    with Slots(shape, most) as slots:
        while granted < most:
            time.sleep(0.05)
            if stop and stop.is_set():
                raise StoppedError("Stopped while waiting for the cluster.")
            if (latest := slots.granted()) != granted:
                granted, changed = latest, time.monotonic()
            if granted >= fewest and time.monotonic() - changed > _SETTLE_SECONDS:
                break
            if granted < fewest and time.monotonic() - started > timeout:
                raise InputError(_shortage(shape, fewest, granted, timeout))
    return granted


def _shortage(shape: WorkerShape, wanted: int, granted: int, timeout: float) -> str:
    total = ray.cluster_resources()
    each = " and ".join(f"{amount:g} {name}" for name, amount in shape.resources.items())
    return (
        f"The Ray cluster has too little free hardware after {timeout:g} s: wanted {wanted} "
        f"worker(s) with {each} each, available {granted}. In all it has "
        f"{total.get('CPU', 0):g} CPU and {total.get('GPU', 0):g} GPU. Add nodes, change "
        "--workers, --threads-per-worker or --device, or wait longer with --cluster-timeout."
    )


def workers_that_fit(shape: WorkerShape) -> int:
    """The number of workers that the live nodes would hold if nothing else ran on them."""
    return sum(
        int(min(node["Resources"].get(name, 0) // need for name, need in shape.resources.items()))
        for node in ray.nodes()
        if node["Alive"]
    )


def live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def any_node_lost(nodes: Iterable[str]) -> bool:
    """Whether one of `nodes` is gone. Ray may not know yet, so run a task on each node."""
    time.sleep(_SETTLE_SECONDS)  # A node that shuts down ends its workers first.
    ping = ray.remote(max_retries=0)(lambda: None)
    try:
        for answer in [ping.options(**on_node(node)).remote() for node in nodes]:
            fetch(answer, timeout=90)
    except (ray.exceptions.RayError, TimeoutError):
        return True
    return False
