"""The form of loss that the engine trains on, for both built-in tasks and users' models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class PassInfo:
    """What a loss may need to know about a forward pass, besides its batch."""

    device: torch.device
    micro_batches: Sequence[tuple[int, int]] = ()
    """In training, the row count and the dropout seed of each micro-batch in the batch."""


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
        """Whether the model skips padding, and draws dropout from the seeds in `PassInfo`."""
        for module in model.modules():
            # transformers sets this on every stack of experts that can use a grouped product.
            if autocast and hasattr(module, "has_gate") and "forward" not in vars(module):
                module.forward = partial(_with_cast_experts, module, autocast)

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        # Under every strategy, "bf16" means autocast over fp32 weights.
        with torch.autocast(info.device.type, self.autocast, enabled=self.autocast is not None):
            return self.loss(self.model, batch, info)


def _with_cast_experts(experts: nn.Module, dtype: torch.dtype, *inputs: Any, **named: Any) -> Any:
    """Autocast doesn't cover the grouped product, which computes in the type of its weights."""
    stacks = {name: p for name, p in experts.named_parameters(recurse=False) if p.ndim == 3}
    # Its kernels need rows whose size is a multiple of 16 bytes.
    if any(size * dtype.itemsize % 16 for p in stacks.values() for size in p.shape[1:]):
        stacks = {}
    # An instance attribute hides the parameter from the module's code, but not from a strategy.
    vars(experts).update({name: parameter.to(dtype) for name, parameter in stacks.items()})
    try:
        return type(experts).forward(experts, *inputs, **named)
    finally:
        for name in stacks:
            del vars(experts)[name]
