"""Weights, gradients and optimiser state are all sharded, with PyTorch's FSDP2."""

import math
from contextlib import ExitStack
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from isotrain.errors import InputError
from isotrain.runs.state import SavedState, StateShare
from isotrain.strategies.base import Setup, Strategy, uncached_casts
from isotrain.strategies.blocks import copy_views, find_blocks
from isotrain.strategies.half_gathers import gather_matrices_in
from isotrain.strategies.lockstep import ModuleOrder, require_same_gradients
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.strategies.optimizer import trainable_parameters
from isotrain.strategies.shards import Shard, ShardOptimizer
from isotrain.system.overrides import replaced
from isotrain.workers import group, process


class FullySharded(Strategy):
    """Each block is gathered only while it runs. The rest, such as embeddings, is one FSDP unit."""

    lockstep = shards_weights = True
    _optimizer_class = ShardOptimizer

    def __init__(self, setup: Setup) -> None:
        self._rule = setup.rule
        self._device = setup.device
        with ExitStack() as undo:
            undo.enter_context(process.process_group(setup.device))
            undo.enter_context(process.prompt_release(setup.device))
            self.objective = setup.build()
            blocks = find_blocks(self.objective.model)
            _shard([*blocks.values(), self.objective], setup)
            # Another model may read a weight outside autocast, and would then see it rounded.
            if self.objective.packed and self.objective.autocast:
                for block in blocks.values():
                    gather_matrices_in(self.objective.autocast, block)

            self._parameters = trainable_parameters(self.objective.model)
            self._optimizer = self._optimizer_class(setup.rule, self._shards())
            self._order = ModuleOrder(blocks)
            self._gathered_names: dict[Tensor, str] = {}
            for name, block in {"": self.objective.model, **blocks}.items():
                unit = block if name else self.objective
                _learn_gathered_names(unit, block, name, self._gathered_names)
            self._undo = undo.pop_all()

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        with self._order.checking(training=self.objective.training), uncached_casts(self._device):
            return super().forward(batch, info)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if not self.objective.packed:  # A known family takes one path.
            require_same_gradients(loss, self._gathered_names)
        loss.backward()

    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        gradients = {}
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                gradients[name] = _local(parameter.grad)
                parameter.grad = None
                if divisor != 1:
                    gradients[name].div_(divisor)
        own_norm = torch.nn.utils.get_total_norm(gradients.values()).to(self._device)
        sums = group.sum_in_place(torch.cat([own_norm.square().view(1), totals.to(self._device)]))
        norm = sums[0].sqrt()
        if self._rule.recipe.max_grad_norm:
            factor = self._rule.clip_factor(norm)
            for gradient in gradients.values():
                gradient.mul_(factor)
        self._optimizer.step(learning_rate, gradients)
        return norm, sums[1:]

    def state(self) -> StateShare:
        return self._optimizer.state()

    def restore(self, saved: SavedState) -> None:
        # An evaluation leaves the outermost unit gathered, and that copy would go stale.
        cast(FSDPModule, self.objective).reshard()
        self._optimizer.restore(saved)

    def close(self) -> None:
        with self._undo:
            del self.objective, self._parameters, self._optimizer, self._gathered_names
            process.free_memory(self._device)

    def _shards(self) -> list[Shard]:
        return [_own_rows(name, parameter) for name, parameter in self._parameters.items()]


def _shard(units: list[nn.Module], setup: Setup) -> None:
    """Load and shard one unit at a time, so only one is ever unsharded. The last is the root."""
    scalars = _frozen_scalars(units[-1].get_submodule("model"))
    mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), setup.device.type)
    setup.materialize_buffers(units[-1])
    for unit in units:
        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                setup.materialize(parameter)
        shard_unit(unit, mesh, scalars)


def shard_unit(unit: nn.Module, mesh: DeviceMesh, ignored: set[nn.Parameter] | None = None) -> None:
    """Shard one module, with its gradients summed over the workers and not averaged."""
    unit.register_forward_hook(copy_views)
    # torch 2.11 makes each shard trainable before it copies the flag, which fails for integers.
    with replaced(nn.Parameter.__new__, "__defaults__", (None, False)):
        sharded = fully_shard(unit, mesh=mesh, ignored_params=ignored)
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)


def _frozen_scalars(model: nn.Module) -> set[nn.Parameter]:
    """FSDP2 shards the first dimension, so parameters with none must be left out."""
    for name, parameter in trainable_parameters(model).items():
        if parameter.ndim == 0:
            raise InputError(
                f"fsdp can't train {name}, a parameter with no dimensions. Give it the shape "
                f"(1,), use --freeze {name}, or use --strategy zero3."
            )
    return {parameter for parameter in model.parameters() if parameter.ndim == 0}


def _learn_gathered_names(
    unit: nn.Module, named: nn.Module, prefix: str, names: dict[Tensor, str]
) -> None:
    """Record the names of the gathered parameters, which autograd sees, when `unit` first runs."""

    def learn(*_: object) -> None:
        names.update({parameter: name for name, parameter in named.named_parameters(prefix)})
        hook.remove()

    hook = unit.register_forward_pre_hook(learn)


def _own_rows(name: str, parameter: Tensor) -> Shard:
    shape = tuple(parameter.shape)
    first_row = group.rank() * math.ceil(shape[0] / group.world_size())
    return Shard(name, shape, first_row * math.prod(shape[1:]), _local(parameter))


def _local(sharded: Tensor) -> Tensor:
    with torch.no_grad():
        return cast(DTensor, sharded).to_local().detach().view(-1)
