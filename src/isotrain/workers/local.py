"""Workers as processes on this machine, forked from one that has imported the libraries."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from isotrain.config.layout import Placement
from isotrain.errors import WorkerLostError
from isotrain.events import Restarting
from isotrain.system.imports import importing
from isotrain.workers.base import Item, Launcher, Load, Reporting, Result, Supervision, Worker
from isotrain.workers.fork_server import ForkServer
from isotrain.workers.machine import Hardware, local_hardware, threads_for
from isotrain.workers.worker_group import WorkerGroup, shared_environment


class LocalLauncher(Launcher):
    name = "local"

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._size = placement.worker_range[1]
        self._threads = threads_for(placement, self._size)
        self._modules = ["torch"]
        self._server: ForkServer | None = None

    @contextlib.contextmanager
    def warming_up(self, modules: Sequence[str]) -> Iterator[None]:
        self._modules += modules
        with self._cleanup:
            self._running_server()
            with importing():
                self.hardware()  # Too few GPUs are reported before any slow work.
            yield

    def hardware(self) -> Hardware:
        return local_hardware(self.placement.device, self._size)

    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        failures = 0
        while True:
            try:
                with self.worker_group(self._size, self.hardware().device_type) as group:
                    return group.run(job, supervision, self._threads, self.placement.stall_timeout)
            except WorkerLostError as lost:
                failures += 1
                if failures > supervision.max_failures or supervision.stop.is_set():
                    raise
                self.held.restore()
                supervision.on_event(Restarting(str(lost)))

    def map(self, load: Load[Item, Result], items: Iterable[Item], logs: Path) -> Iterator[Result]:
        new_group = self.worker_group(self._size, self.hardware().device_type)
        # The launcher ends the group too, in case the caller abandons this iterator.
        with self._cleanup.enter_context(contextlib.ExitStack()) as stack:
            group = stack.enter_context(new_group)
            yield from group.map(load, items, logs, self._threads, self.placement.stall_timeout)

    def spread(
        self,
        function: Reporting[Item],
        items: Iterable[Item],
        receive: Callable[[Any], None],
        logs: Path,
    ) -> None:
        with self.worker_group(self._size, "cpu") as group:
            group.spread(function, items, receive, logs, self._threads)

    def worker_group(
        self, size: int, device_type: str
    ) -> contextlib.AbstractContextManager[WorkerGroup]:
        """The processes for one job."""
        return contextlib.closing(WorkerGroup(size, device_type, self._running_server()))

    def _running_server(self) -> ForkServer:
        """One server forks the workers of every job and restart, unless it is lost too."""
        if self._server is None or not self._server.is_alive():
            self._server = ForkServer(self._modules, shared_environment(self._size, self._threads))
            self._cleanup.callback(self._server.close)
        return self._server
