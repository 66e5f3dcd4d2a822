"""One worker, in the driver's own process: the quickest start, and a debugger works."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from isotrain.events import Event, Listener, Notice
from isotrain.system.failures import error_context
from isotrain.workers.base import Item, Launcher, Load, Result, Supervision, Worker
from isotrain.workers.heartbeat import heartbeat_seconds, repeating, take_heartbeat
from isotrain.workers.machine import (
    Hardware,
    claim_device,
    local_hardware,
    threads_for,
    torch_threads,
)
from isotrain.workers.stalls import StallMonitor


class InProcessLauncher(Launcher):
    name = "in-process"

    def hardware(self) -> Hardware:
        return local_hardware(self.placement.device, workers_here=1)

    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        worker = DriverWorker(0, 1, self._device(), supervision)
        with (
            torch_threads(threads_for(self.placement, 1)),
            _stalls_announced(supervision.on_event),
            error_context("Worker 0"),
        ):
            return job(worker)

    def map(self, load: Load[Item, Result], items: Iterable[Item], logs: Path) -> Iterator[Result]:
        device = self._device()
        with torch_threads(threads_for(self.placement, 1)):
            with error_context("Worker 0"):
                function = load(device)
            for item in items:
                with error_context("Worker 0"):
                    result = function(item)
                yield result

    def _device(self) -> torch.device:
        return claim_device(self.hardware().device_type, 0)


def _stalls_announced(emit: Listener) -> AbstractContextManager[None]:
    """The user's own process is never ended: it may only be paused in a debugger."""
    monitor, working = StallMonitor([0], None), threading.current_thread()
    announced = None

    def check() -> None:
        nonlocal announced
        heartbeat = take_heartbeat(working)
        monitor.hear(0, heartbeat)
        if (stall := monitor.check()) and announced != heartbeat.work_done:
            announced = heartbeat.work_done
            emit(Notice(f"{stall}\nThe run waits. With --max-failures, it would restart."))

    return repeating(check, heartbeat_seconds(None), "watchdog")


class DriverWorker(Worker):
    """A worker that shares its process with a driver."""

    def __init__(
        self, rank: int, world_size: int, device: torch.device, supervision: Supervision
    ) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self._supervision = supervision

    def emit(self, event: Event) -> None:
        self._supervision.on_event(event)

    def stop_requested(self) -> bool:
        return self._supervision.stop.is_set()
