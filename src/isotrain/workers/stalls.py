"""Decide from the workers' heartbeats whether one has stalled, and which."""

import math
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from isotrain.errors import WorkerLostError
from isotrain.workers.heartbeat import Heartbeat

_STEPS_ALLOWED = 10
_SHORTEST_SECONDS = 60.0
_SLOW_WORK_SECONDS = 600.0
_STARTING_SECONDS = 1800.0
# If the watcher itself was paused, as when a scheduler suspends the job, that time doesn't count.
_LONGEST_TICK_SECONDS = 1.0
_WORKERS_NAMED = 4
_LOOP_PHASES = ("training", "evaluating", "saving")


class StalledError(WorkerLostError):
    """A worker is alive, but stuck. The message holds its stack."""


@dataclass
class _Watched:
    heartbeat: Heartbeat | None = None
    heard_at: float = 0.0


class StallMonitor:
    """A worker has stalled if its heartbeats stop, or if no worker advances and it is the last."""

    def __init__(
        self,
        ranks: Iterable[int],
        timeout: float | None,
        *,
        sees_all: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Unless it `sees_all` workers, it can't judge progress, and notices only silence."""
        self._workers = {rank: _Watched() for rank in ranks}
        self._timeout, self._sees_all, self._clock = timeout, sees_all, clock
        self._checked_at = clock()
        self._now = self._advanced_at = 0.0

    def hear(self, rank: int, heartbeat: Heartbeat | None) -> None:
        """Take a worker's newest heartbeat, which may be one that was given before."""
        if heartbeat is None or (worker := self._workers.get(rank)) is None:
            return
        before = worker.heartbeat
        if before is None or before.number != heartbeat.number:
            if before is None or _position(before) != _position(heartbeat):
                self._advanced_at = self._now
            worker.heartbeat, worker.heard_at = heartbeat, self._now

    def forget(self, rank: int) -> None:
        """Stop watching a worker whose job has ended."""
        self._workers.pop(rank, None)

    def start_over(self) -> None:
        """Count no time that has passed, because no worker could be heard."""
        self._advanced_at = self._now
        for worker in self._workers.values():
            worker.heard_at = self._now

    def check(self) -> str | None:
        """Call this at least once a second. Returns a description of the stall, if there is one."""
        before, self._checked_at = self._checked_at, self._clock()
        self._now += min(self._checked_at - before, _LONGEST_TICK_SECONDS)
        beats = {rank: w.heartbeat for rank, w in self._workers.items() if w.heartbeat}
        if not beats:
            return None
        slowest = max(beat.slowest_step or 0.0 for beat in beats.values())
        for_a_step = max(_SHORTEST_SECONDS, _STEPS_ALLOWED * slowest)
        quiet = {rank: self._now - self._workers[rank].heard_at for rank in beats}
        limits = {
            rank: self._silence_limit(beat, for_a_step) for rank, beat in _up_to_date(beats).items()
        }
        if silent := [rank for rank in beats if quiet[rank] > limits[rank]]:
            what = f"did not answer for {limits[silent[0]]:.0f} s"
            return self._describe(silent, what, "at its last heartbeat")
        limit = max(self._progress_limit(beat, for_a_step) for beat in beats.values())
        if not self._sees_all or self._now - self._advanced_at <= limit:
            return None
        if any(seconds > limit / 2 for seconds in quiet.values()):
            return None  # One is falling silent, and the others are probably waiting for it.
        begun = {rank: beats[rank].collectives if rank in beats else -1 for rank in self._workers}
        fewest = min(begun.values())
        last = [rank for rank, count in begun.items() if count == fewest]
        if len(last) == len(begun) and any(beat.phase == "running" for beat in beats.values()):
            return None  # A user's function may work for long, as long as nobody waits for it.
        return self._describe(last, f"made no progress for {limit:.0f} s", "now")

    def _silence_limit(self, beat: Heartbeat, for_a_step: float) -> float:
        # Loading a library or a file can keep all of a process's other threads waiting.
        if beat.importing or beat.phase is None:
            return max(self._timeout or _SLOW_WORK_SECONDS, _SHORTEST_SECONDS)
        in_the_loop = beat.phase in _LOOP_PHASES and not beat.compiling
        return self._timeout or max(for_a_step, 0.0 if in_the_loop else _SLOW_WORK_SECONDS)

    def _progress_limit(self, beat: Heartbeat, for_a_step: float) -> float:
        if beat.phase is None:
            return math.inf
        if beat.phase == "running":
            return self._timeout or math.inf
        if _is_uncounted(beat):
            return max(self._timeout or for_a_step, _STARTING_SECONDS)
        if beat.phase != "training":
            return self._timeout or max(for_a_step, _SLOW_WORK_SECONDS)
        return self._timeout or (_STARTING_SECONDS if beat.slowest_step is None else for_a_step)

    def _describe(self, ranks: list[int], what: str, when: str) -> str:
        named = [self._name(rank) for rank in ranks[:_WORKERS_NAMED]]
        more = f" and {len(ranks) - len(named)} more" if len(ranks) > len(named) else ""
        beat = self._workers[ranks[0]].heartbeat
        phase = beat and ("compiling" if beat.compiling else beat.phase)
        doing = f" while {phase}" if phase else ""
        lines = [
            f"Worker{'s' * (len(ranks) > 1)} {', '.join(named)}{more} {what}{doing}. "
            "If such a pause is normal for this work, raise --stall-timeout."
        ]
        for thread, stack in beat.stacks.items() if beat else ():
            frames = traceback.format_list([(*frame, None) for frame in stack])
            lines += [
                f"The stack of worker {ranks[0]} ({thread}) {when}:",
                "".join(frames).rstrip(),
            ]
        return "\n".join(lines)

    def _name(self, rank: int) -> str:
        beat = self._workers[rank].heartbeat
        return f"{rank} (process {beat.pid} on {beat.host})" if beat else f"{rank} (not started)"


def _up_to_date(beats: dict[int, Heartbeat]) -> dict[int, Heartbeat]:
    """Workers enter the loop together, so once one is in it, none can still be starting."""
    if not any(beat.phase in _LOOP_PHASES for beat in beats.values()):
        return beats
    return beats | {
        rank: replace(beat, phase="training", importing=False)
        for rank, beat in beats.items()
        if beat.phase in (None, "starting")
    }


def _position(beat: Heartbeat) -> object:
    return beat.work_done, beat.collectives, beat.stacks if _is_uncounted(beat) else None


def _is_uncounted(beat: Heartbeat) -> bool:
    """Whether the worker counts no work now, so that any change of its stack is progress."""
    return beat.phase == "starting" or beat.compiling or beat.importing
