"""How fast each worker was, from each start of a run, and which of them held the others up."""

import re
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from isotrain.errors import IsotrainError
from isotrain.events import Listener, Notice
from isotrain.runs.storage import Folder

_FOLDER = "speeds"
_SLOW_RATIO = 1.5
# A few milliseconds are noise, and the terminal is told only of a delay that the user would feel.
_SECONDS_LOST_FOR_THE_REPORT = 0.5
_SECONDS_LOST_FOR_A_NOTICE = 30.0


class WorkerSpeed(BaseModel):
    host: str
    tokens: int
    seconds: float


class SlowWorker(NamedTuple):
    rank: int
    host: str
    ratio: float
    seconds_lost: float

    def __str__(self) -> str:
        return (
            f"Worker {self.rank} on {self.host} takes {self.ratio:.1f} times as long as the others "
            "for the same work."
        )


_SPEEDS = TypeAdapter(list[WorkerSpeed])


def slow_workers(speeds: list[WorkerSpeed]) -> list[SlowWorker]:
    costs = {rank: each.seconds / each.tokens for rank, each in enumerate(speeds) if each.tokens}
    usual = median_low(costs.values()) if costs else 0.0
    slow = [
        SlowWorker(rank, speeds[rank].host, cost / usual, (cost - usual) * speeds[rank].tokens)
        for rank, cost in costs.items()
        if cost >= _SLOW_RATIO * usual > 0
    ]
    return [worker for worker in slow if worker.seconds_lost >= _SECONDS_LOST_FOR_THE_REPORT]


class SpeedLog:
    def __init__(self, run: Folder, first_step: int, emit: Listener) -> None:
        self._run, self._name, self._emit = run, f"from-step-{first_step}.json", emit
        self._announced: set[int] = set()

    def write(self, speeds: list[WorkerSpeed]) -> None:
        """`speeds` has one entry for each worker, in rank order."""
        if len(speeds) < 2:
            return
        with suppress(IsotrainError):  # A run must not end for the sake of its report.
            (self._run / _FOLDER).write(self._name, _SPEEDS.dump_json(speeds))
        for worker in slow_workers(speeds):
            felt = worker.seconds_lost >= _SECONDS_LOST_FOR_A_NOTICE
            if felt and worker.rank not in self._announced:
                self._announced.add(worker.rank)
                self._emit(Notice(f"{worker} Check its device, its disk and what else runs there."))


def read_slow_workers(run: Folder) -> list[tuple[int, SlowWorker]]:
    """Each slow worker, with the first step of the start in which it was slow."""
    found = []
    for name in (run / _FOLDER).names():
        if match := re.fullmatch(r"from-step-(\d+)\.json", name):
            with suppress(ValidationError):
                speeds = _SPEEDS.validate_json((run / _FOLDER).read(name))
                found += [(int(match[1]), worker) for worker in slow_workers(speeds)]
    return sorted(found)
