"""Every worker holds the whole model, and gradients are summed once a step."""

from functools import partial

import torch
from torch import Tensor, nn

from isotrain.runs.state import SavedState, StateShare
from isotrain.strategies.base import Setup, Strategy
from isotrain.strategies.optimizer import set_learning_rate, trainable_parameters
from isotrain.strategies.shards import Shard, restore_tensor, state_of
from isotrain.workers import group

_TOTALS_ROOM = 8


class Replicated(Strategy):
    """One flat buffer holds the gradients, the engine's totals and a used flag per parameter.

    A step therefore needs a single all-reduce, and a worker can join it without having run a
    backward pass. torch's DistributedDataParallel allows neither.
    """

    lockstep = False
    may_join = True

    def __init__(self, setup: Setup) -> None:
        self.objective = setup.build()
        for parameter in self.objective.parameters():
            setup.materialize(parameter)
        setup.materialize_buffers(self.objective)
        self._rule = setup.rule
        self._parameters = trainable_parameters(self.objective.model)
        self._optimizer = setup.rule.build(self.objective.model)
        self._sparse_embeddings = _make_embeddings_sparse(self.objective, setup.device)

        sizes = [parameter.numel() for parameter in self._parameters.values()]
        sections = [sum(sizes), len(sizes), _TOTALS_ROOM]
        self._buffer = torch.zeros(sum(sections), device=setup.device)
        self._gradients, self._used_flags, self._totals = self._buffer.split(sections)
        self._views = self._gradients.split(sizes)
        self._used = [False] * len(sizes)
        for index, parameter in enumerate(self._parameters.values()):
            parameter.register_post_accumulate_grad_hook(partial(_mark_used, self._used, index))
        self._clear_gradients()

    def backward(self, loss: Tensor, *, last: bool) -> None:
        loss.backward()

    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        self._totals[: len(totals)] = totals
        used_all_here = all(self._used)
        if used_all_here:
            self._used_flags.fill_(1)
        else:
            self._used_flags.copy_(torch.tensor(self._used))
        self._sum_over_workers()
        if not used_all_here:
            # Plain PyTorch neither decays nor steps a parameter that got no gradient.
            flags = self._used_flags.tolist()
            for parameter, used in zip(self._parameters.values(), flags, strict=True):
                if not used:
                    parameter.grad = None

        if divisor != 1:
            self._gradients.div_(divisor)
        norm = torch.nn.utils.get_total_norm(self._views)
        if self._rule.recipe.max_grad_norm:
            factor = self._rule.clip_factor(norm)
            if factor.is_cuda or factor != 1:  # On a GPU, the comparison would force a sync.
                self._gradients.mul_(factor)
        set_learning_rate(self._optimizer, learning_rate)
        self._optimizer.step()
        totals = self._totals[: len(totals)].clone()
        self._clear_gradients()
        return norm, totals

    def state(self) -> StateShare:
        whole = [Shard(name, tuple(p.shape), 0, p) for name, p in self._parameters.items()]
        return state_of(self._optimizer, whole, group.rank(), group.world_size())

    def restore(self, saved: SavedState) -> None:
        for name, parameter in self._parameters.items():
            restore_tensor(self._optimizer, parameter, saved, name)

    def _sum_over_workers(self) -> None:
        group.sum_in_place(self._buffer)

    def _clear_gradients(self) -> None:
        self._buffer.zero_()
        self._used[:] = [False] * len(self._used)
        self._attach_gradients()

    def _attach_gradients(self) -> None:
        for parameter, view in zip(self._parameters.values(), self._views, strict=True):
            parameter.grad = view.view(parameter.shape)


def _make_embeddings_sparse(model: nn.Module, device: torch.device) -> list[nn.Embedding]:
    """Use sparse gradients, to avoid zeroing and adding a whole table for every micro-batch."""
    # Only in transformers' models: other code may read a table's gradient and expect it dense.
    owners = [m for m in model.modules() if type(m).__module__.startswith("transformers.")]
    tables = [child for m in owners for child in m.children() if type(child) is nn.Embedding]
    tables = [t for t in tables if device.type == "cpu" and not t.scale_grad_by_freq]
    for table in tables:
        table.sparse = True
    return tables


def _mark_used(used: list[bool], index: int, _parameter: nn.Parameter) -> None:
    used[index] = True
