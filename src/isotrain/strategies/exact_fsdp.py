"""`fsdp` whose result has the same bits on any number of workers, and as under `ddp`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isotrain.errors import RunError
from isotrain.runs.state import SavedState, StateShare
from isotrain.strategies import exact
from isotrain.strategies.base import Setup
from isotrain.strategies.blocks import find_blocks
from isotrain.strategies.fsdp import FullySharded
from isotrain.strategies.optimizer import UpdateRule
from isotrain.strategies.ordered_sum import OrderedSum, join_on, sum_totals
from isotrain.strategies.shards import Shard, ShardOptimizer
from isotrain.strategies.state_hash import StateSums, sum_state
from isotrain.workers import group


class _Padded:
    """Reads only a worker's own range of a saved tensor, and gives zeros on either side of it."""

    def __init__(self, saved: SavedState, own: Mapping[str, Shard]) -> None:
        self._saved, self._own, self.optimizer_steps = saved, own, saved.optimizer_steps

    def parts(self, name: str) -> list[str]:
        return self._saved.parts(name)

    def read(self, name: str, part: str, start: int, stop: int) -> Tensor:
        first, last = self._own[name].start, self._own[name].start + len(self._own[name].weights)
        values = self._saved.read(name, part, first, last)
        return nn.functional.pad(values, (first - start, stop - last))


class AlignedOptimizer(ShardOptimizer):
    """Steps a shard whose ends are not aligned in a wider copy, whose ends are."""

    def __init__(self, rule: UpdateRule, shards: Iterable[Shard]) -> None:
        self._own = {shard.name: shard for shard in shards}
        self._wide = {name: _widened(shard) for name, shard in self._own.items()}
        self._copied = [n for n, shard in self._own.items() if self._wide[n] is not shard]
        super().__init__(rule, self._wide.values())

    def new_gradient(self, name: str) -> Tensor:
        """Zeros in the form that `step` takes."""
        return torch.zeros_like(self._wide[name].weights)

    def own_part(self, name: str, wide: Tensor) -> Tensor:
        own = self._own[name]
        return wide[own.start - self._wide[name].start :][: len(own.weights)]

    def step(self, learning_rate: float, gradients: Mapping[str, Tensor]) -> None:
        super().step(learning_rate, gradients)
        self._copy_back()

    def state(self) -> StateShare:
        share = super().state()
        slices = [
            replace(s, start=self._own[s.name].start, values=self.own_part(s.name, s.values))
            for s in share.slices
        ]
        return replace(share, slices=slices)

    def restore(self, saved: SavedState) -> None:
        super().restore(_Padded(saved, self._own))
        self._copy_back()

    def _copy_back(self) -> None:
        for name in self._copied:
            self._own[name].weights.copy_(self.own_part(name, self._wide[name].weights))


class ExactSharded(FullySharded):
    """Takes each gathered weight's gradient before FSDP2 sees it, which then has none to sum.

    FSDP2's custom reduce-scatter would not do: it is not told whose gradients it holds, and on one
    worker it isn't called.
    """

    _optimizer_class = AlignedOptimizer
    _optimizer: AlignedOptimizer

    def __init__(self, setup: Setup) -> None:
        super().__init__(exact.prepared(setup))
        model = self.objective.model
        tables = exact.sparse_tables(model, setup.device)
        self._tables = {name for name, p in self._parameters.items() if p in tables}
        exact.group_gradients_by_block(model)
        for name, block in find_blocks(model).items():
            check = partial(_refuse_inputs_in_containers, name)
            block.register_forward_pre_hook(check, prepend=True, with_kwargs=True)
        self._sum = OrderedSum()
        self._totals: dict[str, Tensor] = {}
        self._losses: list[Tensor] = []
        self._taken: set[str] = set()
        self._undo.enter_context(exact.deterministic_kernels())

    def backward(self, loss: Tensor, *, last: bool) -> None:
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))
            for parameter, name in self._gathered_names.items()
            if parameter.requires_grad and not isinstance(parameter, DTensor)
        ]
        self._taken.clear()
        try:
            super().backward(loss, last=last)
        finally:
            for hook in hooks:
                hook.remove()
        self._sum.wait()
        self._losses.append(loss.detach())

    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        gradients, self._totals = self._totals, {}
        totals, self._losses = sum_totals(totals.to(self._device), self._losses), []
        with exact.threads_for_update(self._rule):
            norm = self._rule.divide_and_clip(
                list(gradients.values()), divisor, lambda _: self._norm(gradients)
            )
            self._optimizer.step(learning_rate, gradients)
        return norm, totals

    def state_sums(self) -> StateSums:
        return sum_state(self._shards(), self._device, replicated=False)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if name in self._taken:
            raise RunError(
                f"{name} got two gradients in one backward pass, as happens with reentrant "
                "checkpointing, and --exact can't put them in order under fsdp. Give "
                "use_reentrant=False, or use --strategy ddp."
            )
        self._taken.add(name)
        if name not in self._totals:
            self._totals[name] = self._optimizer.new_gradient(name)
        dense = gradient.coalesce().to_dense() if gradient.is_sparse else gradient
        total = self._optimizer.own_part(name, self._totals[name])
        self._sum.add(total, dense.contiguous().view(-1), _shard_sizes(dense.shape))

    def _norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """The workers take turns to measure a whole gradient, so that it rounds as under ddp."""
        norms = torch.zeros(len(self._parameters), device=self._device)
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if name in gradients:
                worker, shape = index % group.world_size(), parameter.shape
                own = self._optimizer.own_part(name, gradients[name])
                whole = join_on(worker, own, _shard_sizes(shape))
                if worker == group.rank():
                    norms[index] = exact.norm_of(whole.view(shape), is_table=name in self._tables)
        norm: Tensor = torch.linalg.vector_norm(group.sum_in_place(norms))
        return norm


def _shard_sizes(shape: torch.Size) -> list[int]:
    """The number of elements that FSDP2 gives each worker."""
    rows, workers = math.ceil(shape[0] / group.world_size()), range(group.world_size())
    return [max(0, min(rows, shape[0] - rank * rows)) * shape[1:].numel() for rank in workers]


def _widened(shard: Shard) -> Shard:
    before, stop = shard.start % exact.ALIGNMENT, shard.start + len(shard.weights)
    after = min(-stop % exact.ALIGNMENT, math.prod(shard.shape) - stop)
    if not len(shard.weights) or not (before or after):
        return shard
    weights = nn.functional.pad(shard.weights, (before, after))
    return replace(shard, start=shard.start - before, weights=weights)


def _refuse_inputs_in_containers(name: str, _block: nn.Module, inputs: Any, named: Any) -> None:
    """FSDP2 wraps them in a copy of their container. ddp can't, as the block may change it."""

    def is_hidden(value: Any, inside: bool) -> bool:
        if isinstance(value, Tensor):
            return inside and value.requires_grad
        items = vars(value) if is_dataclass(value) and hasattr(value, "__dict__") else value
        items = list(items.values()) if isinstance(items, dict) else items
        inside |= type(value) is not tuple
        return isinstance(items, list | tuple) and any(is_hidden(item, inside) for item in items)

    if is_hidden((*inputs, *named.values()), False):
        raise RunError(
            f"{name} is given a tensor that needs a gradient inside a list, a dict or a record, "
            "so --exact could round differently under fsdp than under ddp. Pass it by itself or "
            "in a plain tuple, or use --strategy ddp."
        )
