"""The form of loss that the engine trains on, for both built-in tasks and users' models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


@dataclass(frozen=True)
class PassInfo:
    """What a loss may need to know about a forward pass, besides its batch."""

    device: torch.device
    row_seeds: NDArray[np.uint64] | None = None
    """Each row's seed for dropout. With None, any dropout uses the global generators."""


class LossOutput(NamedTuple):
    """A tuple, because FSDP and DeepSpeed look inside it for the tensors to hook."""

    loss_sum: Tensor
    """Summed over the batch. The engine divides it by the whole step's number of targets."""
    target_count: float | None = None
    """The batch's number of targets. It is read only if `Examples.target_counts` gives None."""
    terms: Mapping[str, float] = {}
    """Other sums over the batch, to log as means. They need `target_count`."""
    outputs: Mapping[str, Tensor] = {}
    """In evaluation, the tensors that the metrics need. They are joined along the first axis."""
    row_losses: Tensor | None = None
    """Each row's part of `loss_sum`, without a gradient, for `replay` and `evaluate --errors`."""
    summaries: Mapping[str, Tensor] = {}
    """What a `Coupling` needs to know of each row. The first axis is the rows."""


class CoupledLoss(NamedTuple):
    mean: Tensor
    """It is added, as it is, to the step's mean loss."""
    row_losses: Tensor | None = None
    """If the loss is a mean over rows, each row's loss, without a gradient."""


class Coupling(NamedTuple):
    """A part of the loss that is not a sum over rows. See `engine.coupling`."""

    loss: Callable[[Mapping[str, Tensor]], CoupledLoss]
    """Called with the summaries of all of a step's rows, in the step's order."""
    logged_as: str | None = None
    evaluated: bool = False
    """Whether evaluation adds it too, over as many rows at a time as a step has."""
    checks_repeats: bool = False
    """Whether to check that a pass gives the same summaries twice. That waits for the device."""


Loss = Callable[[Any, Any, PassInfo], LossOutput]
"""Called with the model, a batch and the pass's details."""


class Objective(nn.Module):
    """A model with its loss. Strategies wrap both, so the loss can use weights that are sharded."""

    def __init__(
        self, model: nn.Module, loss: Loss, autocast: torch.dtype | None, packed: bool = False
    ) -> None:
        super().__init__()
        self.model, self.loss, self.autocast = model, loss, autocast
        self.packed = packed
        """Whether the model runs on the packed path, which only known families do."""
        for module in model.modules():
            # transformers sets this on every stack of experts that can use a grouped product.
            if autocast and hasattr(module, "has_gate") and "forward" not in vars(module):
                module.forward = MethodType(_with_cast_experts, module)

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        # Under every strategy, "bf16" means autocast over fp32 weights.
        device_type = "cpu" if info.device.type == "cpu" else "cuda"
        with torch.autocast(device_type, self.autocast, enabled=self.autocast is not None):
            return self.loss(self.model, batch, info)


def _with_cast_experts(experts: nn.Module, *inputs: Any, **named: Any) -> Any:
    """Autocast doesn't cover the grouped product, which computes in the type of its weights."""
    stacks = {name: p for name, p in experts.named_parameters(recurse=False) if p.ndim == 3}
    device_type = "cpu" if all(p.is_cpu for p in stacks.values()) else "cuda"
    dtype = torch.get_autocast_dtype(device_type)
    # Its kernels need rows whose size is a multiple of 16 bytes.
    uneven = any(size * dtype.itemsize % 16 for p in stacks.values() for size in p.shape[1:])
    if uneven or not torch.is_autocast_enabled(device_type):
        stacks = {}
    # An instance attribute hides the parameter from the module's code, but not from a strategy.
    vars(experts).update({name: parameter.to(dtype) for name, parameter in stacks.items()})
    try:
        return type(experts).forward(experts, *inputs, **named)
    finally:
        for name in stacks:
            del vars(experts)[name]
