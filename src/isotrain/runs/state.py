"""Training state in a form that has no worker count or strategy in it.

Every strategy holds runs of consecutive elements of each flattened parameter, so that is the
unit in which state is saved and read back.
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
    """Of the whole tensor."""
    start: int
    values: Tensor
    """Elements `start` onwards of the flattened tensor. May be a view of live state."""


@dataclass(frozen=True)
class StateShare:
    """One worker's share of the state. Together the shares hold each element exactly once."""

    slices: list[Slice]
    optimizer_steps: dict[str, int]
    """By parameter name, for optimisers that count. Workers may repeat each other here."""


class SavedState(Protocol):
    optimizer_steps: dict[str, int]

    def parts(self, name: str) -> list[str]:
        """The parts saved under `name`; none if it is frozen."""

    def read(self, name: str, part: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor, on the CPU."""
