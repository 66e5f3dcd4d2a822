"""What a loss function counted, where a step's targets aren't known before its forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Counted:
    """For one micro-batch."""

    count: float
    sums: dict[str, float]
    """Extra terms, which are logged as the loss is: summed over the step and divided once."""
    outputs: dict[str, Tensor]
    """What the metrics need, on the CPU. Empty in training."""


def add_up(parts: Sequence[Counted]) -> tuple[float, dict[str, float]]:
    """The whole count, and each term's mean over it. One order of `parts` gives one result."""
    count = sum(part.count for part in parts)
    names = dict.fromkeys(name for part in parts for name in part.sums)
    sums = {name: sum(part.sums.get(name, 0.0) for part in parts) for name in names}
    return count, {name: total / (count or 1.0) for name, total in sums.items()}
