"""What a job tells whoever is watching. Events cross processes, so they hold plain values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Notice:
    """Something the user should read: a choice made for them, or rows that were cut."""

    text: str


@dataclass(frozen=True)
class Activity:
    """What is being waited for. `done` counts rows where there is something to count."""

    text: str
    done: int | None = None


@dataclass(frozen=True)
class TrainingStarted:
    completed_steps: int
    total_steps: int
    workers: int
    threads_per_worker: int
    hardware: str = ""
    """The kinds of processor that the workers are on, separated by semicolons."""


@dataclass(frozen=True)
class StepFinished:
    record: dict[str, Any]


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: dict[str, float]


Listener = Callable[[object], None]
