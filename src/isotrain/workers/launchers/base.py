"""What a launcher offers the driver, and what it offers each worker."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeVar

from isotrain.config.layout import Placement
from isotrain.events import Event, Listener

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Hardware:
    """What the workers will run on, which need not be what the driver has."""

    device_type: Literal["cpu", "cuda"]
    supports_bf16: bool = False


class SharedFolder(Protocol):
    """A folder of the driver's that a worker on any node can read. It can be pickled."""

    def local_path(self) -> Path:
        """The folder on the caller's node, copied there first if need be."""


class Worker(ABC):
    """One of the processes that run a job. Its device and threads are set, and with several
    workers so is torch's default process group, which takes CPU tensors on any device type."""

    rank: int
    world_size: int
    device: torch.device

    @abstractmethod
    def emit(self, event: Event) -> None:
        """Hand `event` to the driver's `on_event`, in order and without waiting for it."""

    @abstractmethod
    def stop_requested(self) -> bool:
        """Whether the driver has asked the job to wind up. Cheap; workers may learn it late."""

    def report(self, metrics: Mapping[str, Any], checkpoint: str | None = None) -> None:  # noqa: B027
        """Tell the cluster's own tooling of progress. Every worker must call it together."""


@dataclass
class Supervision:
    """How the driver follows and steers a job."""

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
    """False in all but one process where the driver's code itself runs once per worker."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        pass

    @contextmanager
    def warming_up(self, modules: Sequence[str]) -> Iterator[None]:
        """Have the next job's processes import `modules` while the driver prepares that job."""
        yield

    @abstractmethod
    def hardware(self) -> Hardware:
        """Choose the device type, or raise InputError with what is wanted and what there is."""

    @abstractmethod
    def run(self, job: Callable[[Worker], Result], supervision: Supervision) -> Result:
        """Run `job` on every worker and return rank 0's result.

        An IsotrainError from a worker is raised as it is, and any other exception as a
        WorkerError. Neither is retried. When a worker is lost, the job is run again from its
        start up to `max_failures` times, and then WorkerLostError is raised.
        """

    @abstractmethod
    def map(
        self,
        load: Callable[[torch.device], Callable[[Item], Result]],
        items: Iterable[Item],
        log_dir: Path,
    ) -> Iterator[Result]:
        """Call `load` once on each worker and stream `items` through what it returns.

        Results come in the order of `items`, of which only a few are held at once. A process
        that doesn't lead must still exhaust the iterator, which yields it nothing.
        """

    def preprocess(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Stream `items` through a function that needs no device, keeping their order."""
        return map(function, items)

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """Run `action` once, and give its result or its exception to every driver process."""
        return action()

    def share(self, folder: Path) -> SharedFolder:
        """Make a folder that won't change readable by every worker."""
        return LocalFolder(folder)


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def local_path(self) -> Path:
        return self.path
