"""The events that a job sends to its listeners. They cross processes, so they hold plain values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from isotrain.credentials import redact


@dataclass(frozen=True)
class Notice:
    """A message for the user, such as a default that was chosen or rows that were truncated."""

    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", redact(self.text))


@dataclass(frozen=True)
class Activity:
    """What the job is busy with. If it works through rows, `done` is the number so far."""

    text: str
    done: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", redact(self.text))


@dataclass(frozen=True)
class TrainingStarted:
    completed_steps: int
    total_steps: int
    workers: int
    threads_per_worker: int
    hardware: str = ""
    """The kinds of processor that the workers are on, separated by semicolons."""
    micro_batch_tokens: int | None = None
    fixed_cut: str | None = None
    """Why the cut into micro-batches is part of the recipe, if it is."""
    unit: str = "token"
    """What the steps' `tokens` count: "token" or "row"."""


@dataclass(frozen=True)
class StepFinished:
    record: dict[str, Any]


def share_of_peak(records: Iterable[Mapping[str, Any]]) -> float | None:
    """The MFU of these steps together, in which each counts by its time. None if none has one."""
    known = [record for record in records if record.get("mfu")]
    seconds = sum(record["seconds"] for record in known)
    return sum(record["mfu"] * record["seconds"] for record in known) / seconds if seconds else None


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Restarting:
    """A worker was lost, and the launcher is about to run the job again on new workers."""

    reason: str


@dataclass(frozen=True)
class Reported:
    """A function run by `isotrain.launch` called `report`."""

    metrics: dict[str, Any]
    checkpointed: bool


@dataclass(frozen=True)
class HistoryReplaced:
    """A launched function started or resumed. `history` replaces all of its earlier reports."""

    history: list[dict[str, Any]]


@dataclass(frozen=True)
class Printed:
    """A launched function printed this on the first worker."""

    text: str


@dataclass(frozen=True)
class TrialEvent:
    """An event from one of several trials that run at the same time."""

    trial: str
    event: "Event"


TrainingEvent = TrainingStarted | StepFinished | Evaluated
LaunchEvent = Reported | HistoryReplaced | Printed
Event = Notice | Activity | TrainingEvent | Restarting | LaunchEvent | TrialEvent
Listener = Callable[[Event], None]
