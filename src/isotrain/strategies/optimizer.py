"""The optimiser and the clipping rule that every strategy applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config.recipe import Optimization


@dataclass(frozen=True)
class UpdateRule:
    recipe: Optimization

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        """Build a fused optimiser over the trainable parameters. Each step sets its rate."""
        return self.build_over({n: (p, p.ndim) for n, p in trainable_parameters(model).items()})

    def build_over(self, parts: Mapping[str, tuple[Tensor, int]]) -> torch.optim.Optimizer:
        """Build it over shards. `parts` maps a name to a tensor and its parameter's `ndim`."""
        matrices = [tensor for tensor, ndim in parts.values() if ndim >= 2]
        # Biases and normalisation gains are not decayed.
        vectors = [tensor for tensor, ndim in parts.values() if ndim < 2]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": self.recipe.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        if self.recipe.optimizer == "sgd":
            return torch.optim.SGD(groups, lr=0.0, fused=True)
        betas, epsilon = self.recipe.adam_betas, self.recipe.adam_epsilon
        return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=epsilon, fused=True)

    def divide_and_clip(
        self, gradients: list[Tensor], divisor: float, measure: Callable[[list[Tensor]], Tensor]
    ) -> Tensor:
        """Returns the norm before clipping, which `measure` finds."""
        if gradients and divisor != 1:
            torch._foreach_div_(gradients, divisor)
        norm = measure(gradients)
        if gradients and self.recipe.max_grad_norm:
            factor = self.clip_factor(norm)
            if not factor.is_cpu or factor != 1:  # On a GPU, the comparison would force a sync.
                torch._foreach_mul_(gradients, factor)
        return norm

    def clip_factor(self, norm: Tensor) -> Tensor:
        """What `torch.nn.utils.clip_grad_norm_` multiplies gradients by."""
        return (self.recipe.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable parameters by name. A tied weight appears once, under its first name."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    # ZeRO-3 empties a parameter that it has partitioned, and keeps its shape in `ds_shape`.
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
