"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


@dataclass(frozen=True)
class Schedule:
    """The same rates as transformers' schedules with warm-up. Steps count from 1."""

    decay: str
    peak_rate: float
    warmup_steps: int
    total_steps: int

    def rate(self, step: int) -> float:
        done = step - 1
        if done < self.warmup_steps:
            return self.peak_rate * done / self.warmup_steps
        progress = (done - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak_rate * _DECAYS[self.decay](progress)
