"""The Ray launcher: on a cluster that it joins, or on a Ray that it starts for one run."""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import ray

from isotrain.config.layout import Placement
from isotrain.errors import InputError, IsotrainError, WorkerLostError, counted
from isotrain.events import Event, Notice, Restarting
from isotrain.system.failures import pickled
from isotrain.system.memory import host_memory
from isotrain.system.overrides import environment
from isotrain.workers.base import (
    Item,
    Launcher,
    Load,
    Reporting,
    Result,
    Selection,
    SharedFolder,
    Supervision,
    Worker,
)
from isotrain.workers.machine import Hardware, local_hardware, threads_for, usable_cores
from isotrain.workers.ray.attempt import Attempt, ClusterGrew
from isotrain.workers.ray.capacity import wait_for_workers, workers_that_fit
from isotrain.workers.ray.connection import RayLog, check_address, connected, fetch
from isotrain.workers.ray.private_node import PrivateNode
from isotrain.workers.ray.shared_folder import ClusterFolder
from isotrain.workers.ray.spec import AttemptSpec, WorkerShape
from isotrain.workers.stalls import StalledError
from isotrain.workers.threads import requested_threads

if TYPE_CHECKING:
    from isotrain.workers.ray.tune import Driver

_MOST_PREPROCESS_TASKS = 32
_DRIVER_BYTES = 3 * 2**29
"""About what a driver and its Ray Train processes take on the driver's node."""

_CONNECTED_WITH = "ISOTRAIN_RUNTIME_ENV_HASH"
"""Tells the launchers inside `connect`, also in a sweep's trials, that theirs is in effect."""


def cpus_per_worker(placement: Placement) -> int:
    """On a cluster. The driver's own OMP_NUM_THREADS describes only the driver's machine."""
    variables = (placement.runtime_env or {}).get("env_vars") or {}
    return placement.fixed_threads or requested_threads(variables) or 1


class RayLauncher(Launcher):
    name = "ray"

    def __init__(self, placement: Placement, spare_cpus: int = 0) -> None:
        """If it starts Ray, Ray gets at least one CPU for each worker, plus `spare_cpus`."""
        super().__init__(placement)
        self._spare_cpus = spare_cpus
        self.reports: list[dict[str, Any]] = []
        """The metrics that Ray Train recorded with each checkpoint, in a job's last attempt."""
        self._log = RayLog()
        self._node: PrivateNode | None = None
        self._hardware: Hardware | None = None
        self._modules: Sequence[str] = ()

    def __enter__(self) -> Self:
        address = self.placement.address
        if address in (None, "auto"):
            address = os.environ.get("RAY_ADDRESS") or address
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._log.capturing("ray"))
            if ray.is_initialized():
                in_effect = os.environ.get(_CONNECTED_WITH) == self._runtime_env_hash()
                if self.placement.runtime_env is not None and not in_effect:
                    raise InputError(
                        "Ray is already initialised in this process, so runtime_env comes too "
                        "late. Pass it to your own ray.init() instead."
                    )
            elif address in (None, "local"):
                fewest, most = self.placement.worker_range
                self._hardware = local_hardware(self.placement.device, fewest)
                self._node = PrivateNode(cpus=max(usable_cores(), most + self._spare_cpus))
                cleanup.callback(self._node.close)
            else:
                assert address is not None
                check_address(address, self.placement.cluster_timeout)
                cleanup.enter_context(connected(address, self.placement.runtime_env))
            self._cleanup = cleanup.pop_all()
        return self

    @contextlib.contextmanager
    def warming_up(self, modules: Sequence[str]) -> Iterator[None]:
        self._modules = modules  # Ray Train starts its workers only with the job.
        yield

    def hardware(self) -> Hardware:
        if self._hardware is None:
            assert ray.is_initialized(), "a launcher is for use in a `with` block"
            device = self.placement.device
            cuda = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
            fewest = self.placement.worker_range[0]
            shape = self._shape_on("cuda" if cuda else "cpu")
            wait_for_workers(shape, fewest, fewest, self.placement.cluster_timeout)
            # Without a strategy, the task of a Tune trial must fit in that trial's own resources.
            task = ray.remote(num_gpus=1, max_calls=1, scheduling_strategy="DEFAULT")
            probe: Any = task(local_hardware)
            self._hardware = fetch(probe.remote("cuda", 1)) if cuda else Hardware("cpu")
        return self._hardware

    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        payload = pickled(job)
        fewest, most = self.placement.worker_range
        failures = 0
        while True:
            shape, workers = self._workers(supervision.log_dir, supervision.stop)
            scratch = self._node.scratch if self._node else None
            with tempfile.TemporaryDirectory(
                prefix="isotrain-", dir=scratch, ignore_cleanup_errors=True
            ) as storage:
                settings = self._train_environment()
                spec = AttemptSpec(
                    workers,
                    shape,
                    Path(storage),
                    settings,
                    self._modules,
                    self.placement.stall_timeout,
                )
                attempt = Attempt(spec, most, supervision)
                try:
                    result: Result = attempt.run(payload)
                except ClusterGrew:
                    reason = "The cluster has room for more workers."
                except WorkerLostError as lost:
                    if supervision.stop.is_set():
                        raise
                    if fewest < most and attempt.lost_a_node():
                        reason = "A node left the cluster."
                    elif (failures := failures + 1) <= supervision.max_failures:
                        stalled = isinstance(lost, StalledError)
                        reason = str(lost) if stalled else str(lost).partition(". ")[0] + "."
                    else:
                        raise
                else:
                    self.reports = attempt.reports
                    return result
            self.held.restore()
            supervision.on_event(Restarting(reason))

    def map(self, load: Load[Item, Result], items: Iterable[Item], logs: Path) -> Iterator[Result]:
        from isotrain.workers.ray import data

        shape, workers = self._workers(logs)
        self._capture_data_log()
        self._cleanup.enter_context(data.idle_warning_ignored())
        stream = data.stream_through_actors(load, items, shape, workers)
        return self._cleanup.enter_context(contextlib.closing(stream))

    def preprocess(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._node:
            return super().preprocess(function, items)
        from isotrain.workers.ray import data

        # Fail if no CPU is free, since Ray Data would wait for ever.
        wait_for_workers(WorkerShape("cpu", 1, 1), 1, 1, self.placement.cluster_timeout)
        tasks = min(_MOST_PREPROCESS_TASKS, int(ray.cluster_resources().get("CPU", 1)))
        self._capture_data_log()
        stream = data.stream_through_tasks(function, items, tasks)
        return self._cleanup.enter_context(contextlib.closing(stream))

    def spread_size(self) -> int:
        """Without --workers, it is every CPU of the cluster."""
        self._join_own_node()
        # Fail if no CPU is free, since Ray Data would wait for ever.
        wait_for_workers(WorkerShape("cpu", 1, 1), 1, 1, self.placement.cluster_timeout)
        if self.placement.workers is None:
            return int(ray.cluster_resources().get("CPU", 1))
        return super().spread_size()

    def spread(
        self,
        function: Reporting[Item],
        items: Iterable[Item],
        receive: Callable[[Any], None],
        logs: Path,
    ) -> None:
        from isotrain.workers.ray import spreading

        self._log.write_to(logs)
        self._capture_data_log()
        spreading.spread_over_tasks(function, items, receive, self.spread_size())

    def side_by_side(
        self,
        drivers: Sequence["Driver"],
        receive: Callable[[int, Event], None],
        ended: Callable[[int, IsotrainError | None], None],
        supervision: Supervision,
    ) -> None:
        """Run drivers that each launch this placement, as many at a time as there is room for."""
        from isotrain.workers.ray import tune

        self._log.write_to(supervision.log_dir)
        shape, each = self._shape_on(self.hardware().device_type), self.placement.worker_range[1]
        timeout, most = (
            self.placement.cluster_timeout,
            max(1, host_memory().available // _DRIVER_BYTES),
        )
        fitting = workers_that_fit(shape)
        wanted = max(each, min(fitting, each * len(drivers)))
        # What other jobs hold now is left to them. Nodes that join or leave later do count.
        taken = fitting - wait_for_workers(shape, each, wanted, timeout, supervision.stop)

        def room() -> int:
            return min((workers_that_fit(shape) - max(0, taken)) // each, most)

        trials, at_once = counted(len(drivers), "trial"), max(1, min(room(), len(drivers)))
        supervision.on_event(Notice(f"Running {trials} on Ray Tune, {at_once} at a time."))
        tune.run_trials(drivers, room, receive, ended, supervision.stop)

    def share(self, folder: Path, select: Selection | None = None) -> SharedFolder:
        local = super().share(folder, select)
        return local if self._node else ClusterFolder.of(folder, select)

    def connect(self) -> None:
        """Connect at once, so that the user's Ray Data and later launchers use this Ray."""
        self._join_own_node()
        settings = self._train_environment() | {_CONNECTED_WITH: self._runtime_env_hash()}
        self._cleanup.enter_context(environment(settings))
        import ray.data  # noqa: F401

        self._capture_data_log()

    def _runtime_env_hash(self) -> str:
        return hashlib.sha256(repr(self.placement.runtime_env).encode()).hexdigest()

    def _join_own_node(self) -> None:
        if self._node and not ray.is_initialized():
            runtime_env = dict(self.placement.runtime_env or {})
            asked_for = runtime_env.get("env_vars", {})
            runtime_env["env_vars"] = self._node.worker_environment | asked_for
            self._cleanup.enter_context(environment(self._node.driver_environment))
            self._cleanup.enter_context(connected(self._node.wait_for_address(), runtime_env))

    def _capture_data_log(self) -> None:
        """Importing Ray Data gives its logger handlers of its own, so call this after that."""
        self._cleanup.enter_context(self._log.capturing("ray.data"))

    def _workers(
        self, log_dir: Path, stop: threading.Event | None = None
    ) -> tuple[WorkerShape, int]:
        """What each worker needs, and how many the cluster has room for."""
        self._log.write_to(log_dir)
        self._join_own_node()
        shape = self._shape_on(self.hardware().device_type)
        fewest, most = self.placement.worker_range
        return shape, wait_for_workers(shape, fewest, most, self.placement.cluster_timeout, stop)

    def _shape_on(self, device_type: str) -> WorkerShape:
        if self._node:
            threads = threads_for(self.placement, self.placement.worker_range[1])
            return WorkerShape(device_type, cpus=1, threads=threads)
        threads = cpus_per_worker(self.placement)
        return WorkerShape(device_type, cpus=threads, threads=threads)

    def _train_environment(self) -> dict[str, str]:
        settings = {
            "RAY_CHDIR_TO_TRIAL_DIR": "0",
            # Each report blocks until the controller's next health check.
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(max(self.placement.cluster_timeout, 30)),
            "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
        }
        if self._node:  # Nothing preempts this Ray or collects its metrics.
            settings |= {
                "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
                "RAY_TRAIN_METRICS_ENABLED": "0",
            }
        return {name: os.environ.get(name, value) for name, value in settings.items()}
