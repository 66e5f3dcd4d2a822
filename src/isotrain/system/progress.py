"""What this process is doing and how far it has got, so that a stall can be told from slow work."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["starting", "training", "evaluating", "saving", "running"]
"""A worker is "running" while it is in a user's own function."""

_STEPS_REMEMBERED = 100


@dataclass
class Progress:
    phase: Phase | None = None
    count: int = 0
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_STEPS_REMEMBERED))


current = Progress()


def advance() -> None:
    """Note that a piece of work is done, such as a pass or a chunk of a file. Any thread may."""
    current.count += 1


@contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Mark a piece of work. Each block of "training" is one step."""
    before, current.phase, began = current.phase, phase, time.monotonic()
    if phase == "starting":
        current.step_seconds.clear()  # They are another job's.
    advance()
    try:
        yield
    finally:
        if phase == "training":
            current.step_seconds.append(time.monotonic() - began)
        current.phase = before
        advance()
