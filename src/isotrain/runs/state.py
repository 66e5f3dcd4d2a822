"""Training state in a form that doesn't depend on the worker count or the strategy.

Under every strategy, a worker holds a contiguous range of each flattened parameter, so state is
saved and loaded as such ranges.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

WEIGHT = "weight"


@dataclass(frozen=True)
class Slice:
    name: str
    """The name in the model's own `named_parameters()` or `named_buffers()`."""
    part: str
    """WEIGHT, or the optimiser's key for a per-element state, such as "exp_avg"."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: int
    values: Tensor
    """Elements `start` onwards of the flattened tensor. May be a view of live state."""


@dataclass(frozen=True)
class StateShare:
    """One worker's share of the state. Together the shares hold each element exactly once."""

    slices: list[Slice]
    optimizer_steps: dict[str, int]
    """Each parameter's step count, if the optimiser keeps one. Workers may list the same name."""


class SavedState(Protocol):
    optimizer_steps: dict[str, int]

    def parts(self, name: str) -> list[str]:
        """The parts saved under `name`; none if it is frozen."""

    def read(self, name: str, part: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor.

        A strategy asks once for each part, and for the range that it holds.
        """
