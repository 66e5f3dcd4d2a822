"""The trained model's parameters: their fingerprints, and samples of their gradients."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isotrain.checks.audit.hooks.fingerprints import fingerprint
from isotrain.checks.audit.observations import Vector

_SAMPLES_PER_PARAMETER = 509


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Weights:
    """The model's parameters and any others that its optimisers update, such as a separate head."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._buffers = list(model.buffers())
        self._named: dict[str, Tensor] = dict(model.named_parameters())
        self._known = set(map(id, self._named.values()))
        for optimizer in filter(self.updated_by, optimizers):
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in self._known:
                    self._known.add(id(parameter))
                    self._named[f"the optimiser's parameter {index}"] = parameter
        parameters = self._named.values()
        self.sharded = any(hasattr(p, "placements") or not p.numel() for p in parameters)
        self.count = sum(parameter.numel() for parameter in parameters)
        self._trained = [] if self.sharded else [p for p in parameters if p.requires_grad]
        self._own: dict[int, Vector] = {}
        self._hooks = [
            parameter.register_hook(partial(self._add_own, index))
            for index, parameter in enumerate(self._trained)
        ]

    def updated_by(self, optimizer: Optimizer) -> bool:
        return any(id(parameter) in self._known for parameter in parameters_of(optimizer))

    def fingerprints(self) -> dict[str, tuple[int, float]]:
        return {
            name: (fingerprint(parameter), float(parameter.detach().float().norm()))
            for name, parameter in ({} if self.sharded else self._named).items()
        }

    def save(self, file: Path) -> None:
        if not self.sharded:
            torch.save([tensor.detach() for tensor in self._state()], file)

    def load(self, file: Path) -> None:
        saved = torch.load(file, map_location="cpu", mmap=True)
        for tensor, value in zip(self._state(), saved, strict=True):
            tensor.data.copy_(value)

    def gradient(self) -> Vector | None:
        """Sample the current `.grad`s, which include any all-reduce that has run."""
        parameters = enumerate(self._trained)
        return self._joined({i: _sample(p.grad) for i, p in parameters if p.grad is not None})

    def take_own_gradient(self) -> Vector | None:
        """Sample what this worker's own backward passes have produced since the last call."""
        own, self._own = self._own, {}
        return self._joined(own)

    def stop_sampling(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _state(self) -> list[Tensor]:
        return [*self._named.values(), *self._buffers]

    def _add_own(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._own[index] = self._own.get(index, 0) + _sample(gradient)

    def _joined(self, samples: dict[int, Vector]) -> Vector | None:
        if not samples:
            return None
        blanks = (np.zeros(min(p.numel(), _SAMPLES_PER_PARAMETER)) for p in self._trained)
        return np.concatenate([samples.get(index, blank) for index, blank in enumerate(blanks)])


def _sample(tensor: Tensor) -> Vector:
    flat = tensor.detach().to_dense().reshape(-1)
    count = min(len(flat), _SAMPLES_PER_PARAMETER)
    return flat[torch.arange(count) * len(flat) // count].cpu().double().numpy()
