"""Evaluation that counts every row exactly once, on any number of workers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.engine.counting import Counted
from isotrain.engine.feed import Feed
from isotrain.strategies.base import Batch
from isotrain.workers import group

_WINDOW_ROWS = 2048


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """The summed loss over the summed weight."""
    weight: float
    observations: NDArray[Any]
    """What the loss function returned beside the loss, joined along the first axis."""
    counted: Sequence[Counted] = ()
    """In place of those, for each micro-batch, where the loss does the counting."""


def evaluate(
    forward: Callable[[Batch], tuple[Tensor, Any]],
    feed: Feed,
    *,
    lockstep: bool = False,
    cancelled: Callable[[], bool] = lambda: False,
    on_progress: Callable[[int], None] = lambda rows_done: None,
) -> Evaluation | None:
    """All workers call this together, and all get the result: None if any of them cancelled."""
    loss_sum = weight = 0.0
    observations = []
    for start in range(0, len(feed.examples), _WINDOW_ROWS):
        rows = np.arange(start, min(start + _WINDOW_ROWS, len(feed.examples)))
        mine = []
        with torch.no_grad():
            for work in feed.rounds(rows, lockstep=lockstep):
                # Workers in lockstep may leave only where all of them do.
                if cancelled() and not lockstep:
                    break
                loss, seen = forward(work.batch)
                if work.micro_batch is not None:
                    mine.append((work.micro_batch, loss, seen))
        on_host = [(i, float(loss), _on_host(seen)) for i, loss, seen in mine]
        shares = group.gather((cancelled(), on_host))
        if any(gave_up for gave_up, _ in shares):
            return None
        # Added in the order of the cut, so that rounding doesn't depend on the workers.
        for _, loss_value, seen_values in sorted(r for _, results in shares for r in results):
            loss_sum += loss_value
            observations += [] if seen_values is None else [seen_values]
        weight += float(feed.examples.weights(rows).sum())
        on_progress(int(rows[-1]) + 1)
    if feed.counted_by_loss:
        weight = sum(counted.count for counted in observations)
        return Evaluation(
            loss_sum / weight if weight else math.nan, weight, np.empty(0), observations
        )
    joined = np.concatenate(observations) if observations else np.empty(0)
    return Evaluation(loss_sum / weight, weight, joined)


def _on_host(seen: Any) -> Any:
    return seen.cpu().numpy() if isinstance(seen, Tensor) else seen
