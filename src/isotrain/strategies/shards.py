"""An optimiser over the parameter shards that one worker owns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain.runs.state import WEIGHT, SavedState, Slice, StateShare
from isotrain.strategies.optimizer import UpdateRule, set_learning_rate


@dataclass(frozen=True)
class Shard:
    name: str
    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    start: int
    weights: Tensor
    """A view of the live weights, from element `start` of the flattened parameter."""


class ShardOptimizer:
    """Keeps separate state for each parameter, as plain PyTorch does, however they are packed.

    Each parameter therefore has its own step count, and one without a gradient is left unchanged.
    """

    def __init__(self, rule: UpdateRule, shards: Iterable[Shard]) -> None:
        self._shards = {shard.name: shard for shard in shards if shard.weights.numel()}
        self._optimizer = rule.build_over(
            {name: (shard.weights, len(shard.shape)) for name, shard in self._shards.items()}
        )

    def step(self, learning_rate: float, gradients: Mapping[str, Tensor]) -> None:
        """Update the parameters that `gradients` names, each with its shard's flat gradient."""
        for name, gradient in gradients.items():
            if name in self._shards:
                self._shards[name].weights.grad = gradient
        set_learning_rate(self._optimizer, learning_rate)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> StateShare:
        return state_of(self._optimizer, self._shards.values())

    def restore(self, saved: SavedState) -> None:
        for name, shard in self._shards.items():
            restore_tensor(self._optimizer, shard.weights, saved, name, shard.start)


def state_of(
    optimizer: torch.optim.Optimizer, shards: Iterable[Shard], rank: int = 0, holders: int = 1
) -> StateShare:
    """Weights and optimiser state. If several workers hold the same shards, each gets a part."""
    slices, steps = [], {}
    for shard in shards:
        parts = {WEIGHT: shard.weights, **optimizer.state.get(shard.weights, {})}
        if "step" in parts:
            steps[shard.name] = int(parts.pop("step"))
        start, stop = (shard.weights.numel() * each // holders for each in (rank, rank + 1))
        for part, tensor in parts.items():
            values = tensor.detach().flatten()[start:stop]
            slices.append(Slice(shard.name, part, shard.shape, shard.start + start, values))
    return StateShare(slices, steps)


def restore_tensor(
    optimizer: torch.optim.Optimizer, weights: Tensor, saved: SavedState, name: str, start: int = 0
) -> None:
    """Load `weights` and their optimiser state from parameter `name`, at element `start`."""

    def read(part: str) -> Tensor:
        return saved.read(name, part, start, start + weights.numel()).view(weights.shape)

    weights.data.copy_(read(WEIGHT))
    state = {p: torch.empty_like(weights).copy_(read(p)) for p in saved.parts(name) if p != WEIGHT}
    if name in saved.optimizer_steps:
        state["step"] = torch.tensor(float(saved.optimizer_steps[name]), device=weights.device)
    if state:
        optimizer.state[weights] = state
