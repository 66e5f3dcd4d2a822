"""The driver's side of one attempt at a job on Ray Train, with a fixed number of workers."""

import contextlib
import math
import pickle
import time
from typing import Any

import ray

from isotrain.errors import IsotrainError, RunError, StoppedError, WorkerLostError
from isotrain.system.failures import first_cause, grace_seconds
from isotrain.workers.base import Supervision
from isotrain.workers.ray.capacity import Slots, any_node_lost, live_nodes
from isotrain.workers.ray.connection import fetch, on_node, worker_lost
from isotrain.workers.ray.coordinator import ACTOR_OPTIONS, Coordinator
from isotrain.workers.ray.spec import AttemptSpec
from isotrain.workers.stalls import StalledError, StallMonitor

_POLL_SECONDS = 0.1
_HEARTBEAT_TIMEOUT_SECONDS = 15.0
_SHUTDOWN_SECONDS = 10.0
# Wait before growing: nodes often join in a burst, and each resize costs a save and a restart.
_GROWTH_SETTLE_SECONDS = 5.0


class ClusterGrew(Exception):
    """The job was stopped so that it can restart with more workers."""


class Attempt:
    def __init__(self, spec: AttemptSpec, most_workers: int, supervision: Supervision) -> None:
        self.reports: list[dict[str, Any]] = []
        self._spec, self._most_workers, self._supervision = spec, most_workers, supervision
        self._nodes_at_start = live_nodes()
        self._nodes: dict[int, str] = {}
        self._results: dict[int, Any] = {}
        self._failures: dict[int, IsotrainError] = {}
        self._last_heard: dict[int, float] = {}
        self._monitor = StallMonitor(range(spec.workers), spec.stall_timeout)
        self._pending: Any = None
        self._deadline = math.inf
        self._finished = self._growing = self._stopping = False
        self._spare: Slots | None = None
        self._spare_granted, self._spare_changed, self._next_look = 0, 0.0, 0.0

    def run(self, job: bytes) -> Any:
        with contextlib.ExitStack() as self._cleanup:
            actor: Any = ray.remote(Coordinator)
            placed = actor.options(**on_node(), **ACTOR_OPTIONS)
            self._coordinator = placed.remote(self._spec, job)
            self._cleanup.callback(ray.kill, self._coordinator)
            self._cleanup.callback(self._shut_down)
            while not (self._finished or self._all_answered()):
                if time.monotonic() > self._deadline:
                    self._require_workers_alive()
                    break
                self._exchange()
                if stall := self._monitor.check():
                    raise StalledError(stall)
                if self._supervision.stop.is_set() and not self._nodes:
                    raise StoppedError("Stopped before the workers had started.")
                self._watch_for_capacity()
            if self._failures:
                failure = first_cause(list(self._failures.values()))
                ours = self._growing and not self._supervision.stop.is_set()
                raise ClusterGrew if ours and isinstance(failure, StoppedError) else failure
            # Let Ray Train record the run as finished. The result is safe whatever happens now.
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            with contextlib.suppress(WorkerLostError):
                while not self._finished and time.monotonic() < deadline:
                    self._exchange()
        return self._results[0]

    def lost_a_node(self) -> bool:
        all_started = len(self._nodes) == self._spec.workers
        return any_node_lost(set(self._nodes.values()) if all_started else self._nodes_at_start)

    def _shut_down(self) -> None:
        """Let Ray Train end by itself. If killed, it blocks Ray Data's CPUs for minutes."""
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
            while self._nodes and not self._finished and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self._finished = fetch(self._coordinator.shut_down.remote(), _SHUTDOWN_SECONDS)

    def _all_answered(self) -> bool:
        return len(self._results) + len(self._failures) == self._spec.workers

    def _exchange(self) -> None:
        if not self._stopping and (self._growing or self._supervision.stop.is_set()):
            self._stopping = True
            self._coordinator.request_stop.remote()
        try:
            if self._pending is None:
                self._pending = self._coordinator.exchange.remote().future()
            messages = self._pending.result(timeout=_POLL_SECONDS)
        except TimeoutError:
            return  # Nothing is new, or the actor is still waiting for its runtime environment.
        except ray.exceptions.RayError as error:
            raise RunError(
                "Ray could not run isotrain on the driver's node. Check --runtime-env, and that "
                f"every node has isotrain installed. Ray says: {error}"
            ) from error
        self._pending = None
        for rank, kind, content in messages:
            match kind:
                case "alive":
                    self._last_heard[rank] = time.monotonic()
                    self._monitor.hear(rank, content)
                case "node":
                    self._nodes[rank] = content
                case "event":
                    self._supervision.on_event(pickle.loads(content))
                case "result":
                    self._results[rank] = pickle.loads(content)
                    self._monitor.forget(rank)
                case "failure":
                    self._monitor.forget(rank)
                    self._failures[rank] = content
                    self._deadline = min(self._deadline, time.monotonic() + grace_seconds(content))
                case "finished":
                    self._finished, self.reports = True, content
                case "broken" if not self._all_answered():
                    raise worker_lost(f"Ray says: {content}")
                case "broken":
                    self._finished = True

    def _require_workers_alive(self) -> None:
        """Raise WorkerLostError if a worker is silent: its death probably caused the failure.

        The other workers can get a connection error before Ray notices that a node is gone.
        """
        while silent := [
            rank
            for rank in self._nodes.keys() - self._results.keys() - self._failures.keys()
            if self._last_heard.get(rank, 0) < self._deadline
        ]:
            if time.monotonic() > self._deadline + _HEARTBEAT_TIMEOUT_SECONDS:
                failure = first_cause(list(self._failures.values()))
                raise worker_lost(f"Worker {min(silent)} stopped responding, and then: {failure}")
            self._exchange()

    def _watch_for_capacity(self) -> None:
        now = time.monotonic()
        missing = self._most_workers - self._spec.workers
        # Wait until this attempt's workers are placed, or the spare slots could take their CPUs.
        if not missing or len(self._nodes) < self._spec.workers or now < self._next_look:
            return
        self._next_look = now + 1
        if self._spare is None:
            self._spare = self._cleanup.enter_context(Slots(self._spec.shape, missing))
        if (granted := self._spare.granted()) != self._spare_granted:
            self._spare_granted, self._spare_changed = granted, now
        settled = now - self._spare_changed > _GROWTH_SETTLE_SECONDS
        self._growing |= granted == missing or (granted > 0 and settled)
