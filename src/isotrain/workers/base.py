"""The interfaces between a launcher, the driver (the process that starts a job) and workers."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from isotrain.config.layout import Placement
from isotrain.errors import InputError
from isotrain.events import Event, Listener
from isotrain.workers.held_files import HeldFiles
from isotrain.workers.machine import Hardware

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
Load = Callable[["torch.device"], Callable[[Item], Result]]
Reporting = Callable[[Item, Callable[[Any], None]], None]
"""Works on an item, and reports its results along the way by calling its second argument."""
Selection = Callable[[Path], list[Path]]


class SharedFolder(Protocol):
    """A folder of the driver's that a worker on any node can read. It can be pickled."""

    def local_path(self) -> Path:
        """The folder's path on the caller's node. It is copied there first if necessary."""


class Worker(ABC):
    """One process of a job, with its device and threads already set. With several workers,
    torch's default process group is ready too, and accepts CPU tensors even on GPU workers."""

    rank: int
    world_size: int
    device: torch.device

    @abstractmethod
    def emit(self, event: Event) -> None:
        """Hand `event` to the driver's `on_event`, in order and without waiting for it."""

    @abstractmethod
    def stop_requested(self) -> bool:
        """Whether the driver has asked the job to stop. Cheap, but workers may briefly disagree."""

    def report(self, metrics: Mapping[str, Any], checkpoint: str | None = None) -> None:  # noqa: B027
        """Pass progress to Ray Train, if it runs the job. All workers must call this together."""


@dataclass
class Supervision:
    """How the driver monitors, stops and restarts a job."""

    log_dir: Path
    """A local folder that receives whatever the workers and their libraries print."""
    on_event: Listener = lambda event: None
    stop: threading.Event = field(default_factory=threading.Event)
    """Set it to make `Worker.stop_requested` true."""
    max_failures: int = 0


class Launcher(ABC):
    """Runs functions on workers. Use it in a `with` block, which leaves no process behind."""

    name: str
    leads: bool = True
    """Under torchrun, every worker runs the driver's code, and this is True on rank 0 only."""
    starts_workers: bool = True
    """False under torchrun, where a driver can't end the other workers to run a job again."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._cleanup = ExitStack()
        self.held = HeldFiles()
        """The cached files that were shared. Restore them before workers start again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with closing(self.held):
            self._cleanup.close()

    @contextmanager
    def warming_up(self, modules: Sequence[str]) -> Iterator[None]:
        """Have `modules` imported for the workers while the driver prepares their job."""
        yield

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Read the driver's own inputs in this block. If one driver process fails, all do."""
        yield

    @abstractmethod
    def hardware(self) -> Hardware:
        """Choose the device type, or raise InputError if there is too little hardware."""

    @abstractmethod
    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        """Run `job` on every worker and return rank 0's result.

        An IsotrainError from a worker is raised as it is, and any other exception as a
        WorkerError. Neither is retried. When a worker is lost, the job is run again from its
        start up to `max_failures` times, and then WorkerLostError is raised.
        """

    @abstractmethod
    def map(self, load: Load[Item, Result], items: Iterable[Item], logs: Path) -> Iterator[Result]:
        """Call `load` once on each worker and stream `items` through what it returns.

        Results come in the order of `items`, and only a few are in memory at once. Where `leads`
        is False, the iterator yields nothing but must still be exhausted.
        """

    def preprocess(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Stream `items` through a function that needs no device, keeping their order."""
        return map(function, items)

    def spread_size(self) -> int:
        """The number of items that `spread` works on at once."""
        return self.placement.worker_range[1]

    def spread(
        self,
        function: Reporting[Item],
        items: Iterable[Item],
        receive: Callable[[Any], None],
        logs: Path,
    ) -> None:
        """Give each item to the next free worker, and `receive` their reports in any order.

        It is for long items that need no device. If a worker is lost, an item may be done twice.
        """
        for item in items:
            function(item, receive)

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """Run `action` where `leads` is True. Every driver process gets its result or exception."""
        return action()

    def share(self, folder: Path, select: Selection | None = None) -> SharedFolder:
        """Make `folder` readable by every worker. Its files must not change afterwards.

        For a folder of the user's, `select` lists the files that workers need.
        """
        self.held.hold(folder)
        return LocalFolder(folder, _stamps(select(folder)) if select else {})


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    stamps: Mapping[Path, object] = field(default_factory=dict)

    def local_path(self) -> Path:
        # A restarted worker would otherwise take its frozen weights from the new files.
        if _stamps(self.stamps) != self.stamps:
            raise InputError(f"{self.path} changed during the run. Restore it, and run again.")
        return self.path


def _stamps(files: Iterable[Path]) -> dict[Path, object]:
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()}
