"""Choose the default size of a pass from the memory that is free. Workers and `plan` share this."""

from torch import nn

from isotrain.workloads.text.activations import activation_bytes_per_token
from isotrain.workloads.text.footprint import (
    Settings,
    Weights,
    buffer_bytes,
    checkpoint_bytes,
    state_bytes,
)

MOST_TOKENS = {"cpu": 2048, "cuda": 32768}
"""Larger passes are no faster."""
_USABLE_SHARE = 0.8
"""The rest is for fragmentation, and for the error of the estimate."""
_GRAIN = 64
_HOLES, _HOLES_WITH_ADAPTERS = 0.2, 0.9
"""The freed heap that glibc can't reuse, as a measured share of the activations. It lies between
the tensors that autograd keeps, and each LoRA adapter leaves three holes the size of its output."""


def fitting_tokens(free_bytes: int, bytes_per_token: int, device_type: str) -> int:
    """The most tokens that a pass should have. A row that is longer still runs, alone."""
    tokens = int(_USABLE_SHARE * free_bytes / bytes_per_token) // _GRAIN * _GRAIN
    return max(_GRAIN, min(tokens, MOST_TOKENS[device_type]))


def token_bytes(model: nn.Module, settings: Settings, row_length: int) -> int:
    """The memory that a pass takes for each token, with what a CPU's allocator wastes."""
    size = activation_bytes_per_token(
        model,
        row_length=row_length,
        precision=settings.precision,
        gradient_checkpointing=settings.gradient_checkpointing,
        packed=settings.packed,
    )
    sharded = settings.sharding.optimizer and settings.workers > 1
    if settings.device_type != "cpu" or sharded or settings.gradient_checkpointing:
        return size  # See `workers.process.prompt_release`.
    return int(size * (1 + (_HOLES_WITH_ADAPTERS if hasattr(model, "peft_config") else _HOLES)))


def fixed_bytes(weights: Weights, settings: Settings) -> int:
    """All that the model takes on a worker's device besides activations."""
    total = sum(state_bytes(weights.whole, settings).values())
    total += buffer_bytes(weights, settings, MOST_TOKENS[settings.device_type])
    if settings.device_type == "cpu":
        total += checkpoint_bytes(weights.whole, settings)
    return total


def reserved_bytes(weights: Weights, settings: Settings) -> int:
    """The part of `fixed_bytes` that is still to be allocated once the strategy is built."""
    state = state_bytes(weights.whole, settings)
    held = state["weights"]
    if not settings.sharding.optimizer:  # ddp makes its gradients' buffer when it is built.
        held += state["gradients"]
    return fixed_bytes(weights, settings) - held
