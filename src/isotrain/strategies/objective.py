"""The form of loss that the engine trains on, for both built-in tasks and users' models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        # Under every strategy, "bf16" means autocast over fp32 weights.
        with torch.autocast(info.device.type, self.autocast, enabled=self.autocast is not None):
            return self.loss(self.model, batch, info)
