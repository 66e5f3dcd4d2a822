"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from isotrain.config.resolved import ResolvedRecipe

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
    "wsd": lambda progress: 1 - progress,
}


@dataclass(frozen=True)
class Schedule:
    """The same rates as transformers' schedules with warm-up. Steps count from 1.

    Only transformers' wsd warms up from the floor. Here every warm-up starts at 0, so that runs
    with different floors or decays agree until their decay begins.
    """

    recipe: ResolvedRecipe
    total_steps: int

    def rate(self, step: int) -> float:
        recipe, done = self.recipe, step - 1
        peak, start = recipe.learning_rate, recipe.warmup_steps
        if done < recipe.warmup_steps:
            return peak * done / recipe.warmup_steps
        if recipe.lr_scheduler == "wsd":
            start = self.total_steps - (recipe.decay_steps or 0)
        if done <= start:
            return peak
        left = _DECAYS[recipe.lr_scheduler]((done - start) / (self.total_steps - start))
        # In this form, a floor of 0 or a constant rate adds no rounding.
        return peak * left + recipe.min_learning_rate * (1 - left)
