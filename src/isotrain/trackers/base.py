"""What a tracker is, and the rows of metrics that it gets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from isotrain.runs.storage import Folder


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same at every start of a run. A new run in the same folder has another."""
    folder: Folder
    files: Path
    """The run's folder. For a run at a URL, it is a local one that the driver uploads."""
    parameters: dict[str, Any]
    finished: bool
    """Whether it had finished before this command."""


class Row(NamedTuple):
    """A step's metrics, or its evaluation's."""

    step: int
    is_evaluation: bool
    metrics: dict[str, float]

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Row":
        """From a line of metrics.jsonl."""
        named = {_metric_name(name): value for name, value in record.items() if name != "step"}
        for source, tokens in record.get("tokens_by_source", {}).items():
            named[f"tokens_by_source/{source}"] = tokens
        return cls(record["step"], "loss" not in record, numbers(named))

    @property
    def position(self) -> tuple[int, bool]:
        return self.step, self.is_evaluation


@dataclass(frozen=True)
class Ending:
    state: Literal["finished", "stopped", "failed"]
    step: int = 0
    """The step that was exported, if the run has finished."""
    metrics: Mapping[str, float] | None = None
    """Those of the exported model."""
    evaluation_may_follow: bool = False
    """Whether a resume may still evaluate the last step."""


class Tracker(ABC):
    """It lives in a process of its own, where it may block, raise and set variables.

    A new one gets all rows from the run's first step, in order and each once. It skips or replaces
    those that an earlier one has stored. After an exception, it is dropped and another is made.
    """

    location: str
    """Where the user finds the run."""

    @abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def log(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def close(self, ending: Ending) -> None: ...


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Leave out text and NaN, which is null by the time that it is read from metrics.jsonl."""
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def _metric_name(name: str) -> str:
    return name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"
