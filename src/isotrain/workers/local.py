"""Workers as plain child processes on this machine."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from isotrain.config.layout import Placement
from isotrain.errors import WorkerLostError
from isotrain.events import Restarting
from isotrain.workers.base import Item, Launcher, Load, Result, Supervision, Worker
from isotrain.workers.machine import Hardware, local_hardware, threads_for
from isotrain.workers.worker_group import WorkerGroup


class LocalLauncher(Launcher):
    name = "local"

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self._size = placement.worker_range[1]
        self._threads = threads_for(placement, self._size)
        self._warm: list[WorkerGroup] = []

    @contextlib.contextmanager
    def warming_up(self, modules: Sequence[str]) -> Iterator[None]:
        with self.worker_group(self._size, self.hardware().device_type) as group:
            group.warm_up(modules, self._threads)
            self._warm = [group]
            try:
                yield
            finally:
                self._warm = []

    def hardware(self) -> Hardware:
        return local_hardware(self.placement.device, self._size)

    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        failures = 0
        while True:
            try:
                with self.worker_group(self._size, self.hardware().device_type) as group:
                    return group.run(job, supervision, self._threads)
            except WorkerLostError as lost:
                failures += 1
                if failures > supervision.max_failures or supervision.stop.is_set():
                    raise
                supervision.on_event(Restarting(str(lost)))

    def map(self, load: Load[Item, Result], items: Iterable[Item], logs: Path) -> Iterator[Result]:
        # The launcher ends the group too, in case the caller abandons this iterator.
        with self._cleanup.enter_context(contextlib.ExitStack()) as stack:
            group = stack.enter_context(self.worker_group(self._size, self.hardware().device_type))
            yield from group.map(load, items, logs, self._threads)

    def worker_group(
        self, size: int, device_type: str
    ) -> contextlib.AbstractContextManager[WorkerGroup]:
        """The processes for one job."""
        return contextlib.closing(
            self._warm.pop() if self._warm else WorkerGroup(size, device_type)
        )
