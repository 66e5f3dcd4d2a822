"""Model FLOPs utilisation (MFU), as PaLM defines it (Chowdhery et al., 2022, appendix B)."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from isotrain.engine.feed import Feed
from isotrain.engine.order import Indices


@dataclass(frozen=True)
class ModelFlops:
    """The operations in the matrix products of a forward and a backward pass."""

    per_token: int
    per_attended_pair: Counter[int | None] = field(default_factory=Counter)
    """By the most tokens that a token attends to. None stands for its whole row."""

    def of_rows(self, lengths: Indices) -> float:
        tokens = lengths.astype(np.float64)
        total = self.per_token * tokens.sum()
        for window, flops in self.per_attended_pair.items():
            total += flops * (tokens * np.minimum(tokens, window or np.inf)).sum()
        return float(total)


@dataclass(frozen=True)
class Utilization:
    feed: Feed
    flops: ModelFlops
    peak_rate: float
    """The FLOPs a second that all of the workers' devices can do together."""

    def of_step(self, step: int, seconds: float) -> float:
        lengths = self.feed.examples.lengths(self.feed.stream.draw(step).rows)
        return self.flops.of_rows(lengths) / (self.peak_rate * seconds)
