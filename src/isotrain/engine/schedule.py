"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from isotrain.config.resolved import ResolvedRecipe

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


@dataclass(frozen=True)
class Schedule:
    """The same rates as transformers' schedules with warm-up. Steps count from 1."""

    recipe: ResolvedRecipe
    total_steps: int

    def rate(self, step: int) -> float:
        done, peak, warmup = step - 1, self.recipe.learning_rate, self.recipe.warmup_steps
        if done < warmup:
            return peak * done / warmup
        progress = (done - warmup) / (self.total_steps - warmup)
        return peak * _DECAYS[self.recipe.lr_scheduler](progress)
