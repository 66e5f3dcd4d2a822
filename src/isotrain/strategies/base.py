"""The interface between the engine and a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from isotrain.runs.state import SavedState, StateShare
from isotrain.strategies.objective import LossOutput, Objective, PassInfo
from isotrain.strategies.optimizer import UpdateRule
from isotrain.strategies.state_hash import StateSums


@dataclass(frozen=True)
class Setup:
    """What a strategy is built from."""

    build: Callable[[], Objective]
    """Builds the same weights on every worker, on the CPU. Pretrained weights are memory-mapped in
    their stored dtype, and use no memory until `Setup.materialize` copies them."""
    rule: UpdateRule
    device: torch.device
    frozen_dtype: torch.dtype = torch.float32
    held_in_fp32: set[nn.Parameter] = field(default_factory=set)
    """`build` may add parameters that are rounded like any frozen one, but can't have its type."""

    def materialize(self, parameter: nn.Parameter) -> None:
        """Copy a newly built parameter to the device, in the dtype that it is trained in."""
        dtype = torch.float32 if parameter.requires_grad else self.frozen_dtype
        if not parameter.is_floating_point():
            dtype = parameter.dtype
        parameter.data = parameter.data.to(self.device, dtype, copy=True).contiguous()
        if parameter in self.held_in_fp32:
            self.held_in_fp32.remove(parameter)  # A strategy may replace it, and must free it.
            parameter.data = parameter.data.float()

    def materialize_buffers(self, module: nn.Module) -> None:
        """Copy the buffers too. A single memory-mapped buffer would keep its whole file mapped."""
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.device, copy=True)


class Strategy(ABC):
    """Holds the model and the optimiser.

    Whatever it shards, its update must equal plain PyTorch's on the sum of all workers' gradients.
    """

    lockstep: ClassVar[bool]
    """Whether workers must all run the same number of forward and backward passes."""
    shards_weights: ClassVar[bool] = False
    """Whether a weight is whole only while its module runs."""
    replicates_state: ClassVar[bool] = False
    """Whether every worker holds, and so restores, all the weights and the optimiser's state."""
    objective: Objective

    @classmethod  # noqa: B027
    def check_installed(cls) -> None:
        """Raise InputError if a library that the strategy needs is missing."""

    @abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        """Run the objective, for training or under `torch.no_grad()` for evaluation."""
        output: LossOutput = self.objective(batch, info)
        return output

    @abstractmethod
    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Add the gradient of `loss` to the step's sum. `last` marks this worker's final call."""

    def finish_passes(self) -> None:  # noqa: B027
        """Start whatever collectives this worker still owes for the step's passes.

        Every worker, even an idle one, must call this before it joins any other collective
        between its passes and `update`, because collectives are paired by their order.
        """

    def discard_gradients(self) -> bool:
        """Forget this worker's passes of the current step, even one that raised partway.

        The same rows must then run again, in passes of any size, and the other workers need not
        know. Returns False if that is impossible, and the strategy can then only be closed.
        """
        return False

    @abstractmethod
    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Sum the gradients over workers, clip, step the optimiser and clear the gradients.

        The sum is divided by `divisor` first. Returns the gradient norm before clipping, and the
        small fp32 vector `totals` summed over workers, both on the device. The first of `totals`
        is the sum of the losses given to `backward`.
        """

    def state_sums(self) -> StateSums | None:
        """In an exact run, start hashing the trained weights. All workers call this together."""
        return None

    @abstractmethod
    def state(self) -> StateShare:
        """This worker's share of the trainable weights and of the optimiser's state."""

    @abstractmethod
    def restore(self, saved: SavedState) -> None:
        """Load trainable weights and optimiser state, reading only what this worker holds."""

    def close(self) -> None:  # noqa: B027
        """Undo whatever the strategy changed in this process."""


def uncached_casts(device: torch.device) -> torch.autocast:
    """Keeps autocast from holding a bf16 copy of every gathered weight until the pass ends."""
    return torch.autocast(
        "cpu" if device.type == "cpu" else "cuda", enabled=False, cache_enabled=False
    )
