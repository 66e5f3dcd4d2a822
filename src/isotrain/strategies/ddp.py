"""Every worker holds the whole model, and gradients are summed once a step."""

from functools import partial

import torch
from torch import Tensor, nn

from isotrain.runs.state import SavedState, StateShare
from isotrain.strategies.base import Setup, Strategy
from isotrain.strategies.buckets import Buckets
from isotrain.strategies.optimizer import set_learning_rate, trainable_parameters
from isotrain.strategies.shards import Shard, restore_tensor, state_of
from isotrain.workers import group


class Replicated(Strategy):
    """One flat buffer holds the gradients, and is summed in buckets during the last backward pass.

    A worker can join the sum without having run a backward pass, which torch's
    DistributedDataParallel doesn't allow. Of a sparse embedding table, only the rows that some
    worker looked up are summed, measured and clipped.
    """

    lockstep = False
    replicates_state = True

    def __init__(self, setup: Setup) -> None:
        self.objective = setup.build()
        for parameter in self.objective.parameters():
            setup.materialize(parameter)
        setup.materialize_buffers(self.objective)
        self._rule = setup.rule
        self._parameters = trainable_parameters(self.objective.model)
        self._optimizer = setup.rule.build(self.objective.model)

        parameters: list[Tensor] = list(self._parameters.values())
        sparse = self._sparse_tables(setup.device)
        tables = [p for p in parameters if p in sparse]
        # A backward pass finishes the gradients in about this order.
        self._dense = [p for p in reversed(parameters) if p not in sparse]
        sizes = {p: p.numel() for p in self._dense + tables}
        self._gradients = torch.zeros(sum(sizes.values()), device=setup.device)
        views = dict(zip(sizes, self._gradients.split(list(sizes.values())), strict=True))
        self._views = {p: views[p].view(p.shape) for p in parameters}

        # The flags stay on the CPU, so that reading their sums never waits for a GPU.
        counts = [len(parameters), *map(len, tables)]
        self._flags = torch.zeros(sum(counts), dtype=torch.int32, device="cpu")
        self._used_flags, *row_flags = self._flags.split(counts)
        self._row_flags = dict(zip(tables, row_flags, strict=True))
        self._used = [False] * len(parameters)
        for index, trained in enumerate(parameters):
            trained.register_post_accumulate_grad_hook(partial(_mark_used, self._used, index))
        for table, flags in self._row_flags.items():
            table.register_hook(partial(_mark_rows, flags))
        self._prepare_sum()
        self._clear_gradients()

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if last:
            self._buckets.send_during(loss.backward, loss)
        else:
            loss.backward()

    def finish_passes(self) -> None:
        self._buckets.send_rest()

    def discard_gradients(self) -> bool:
        if self._buckets.all_sent:
            return False
        self._buckets.keep_sent()
        for index, (parameter, view) in enumerate(self._views.items()):
            if self._buckets.is_kept(parameter):
                parameter.grad = None
            else:
                parameter.grad, self._used[index] = view.zero_(), False
        return True

    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        self.finish_passes()
        self._used_flags.copy_(torch.tensor(self._used, device="cpu"))
        group.sum_in_place(self._flags)
        looked_up = {
            table: flags.nonzero()[:, 0]
            for table, flags in self._row_flags.items()
            if not flags.all()
        }
        totals, gradients = self._sum_over_workers(totals, looked_up)
        norm = self._rule.divide_and_clip(list(gradients.values()), divisor, self._norm)
        for table, rows in looked_up.items():
            if gradients[table] is not self._views[table]:
                self._views[table].index_copy_(0, rows, gradients[table])

        used = self._used if all(self._used) else self._used_flags.tolist()
        for (parameter, view), is_used in zip(self._views.items(), used, strict=True):
            # Plain PyTorch neither decays nor steps a parameter that got no gradient.
            parameter.grad = view if is_used else None
        set_learning_rate(self._optimizer, learning_rate)
        self._optimizer.step()
        self._flags.zero_()
        self._used[:] = [False] * len(self._used)
        self._clear_gradients()
        return norm, totals

    def state(self) -> StateShare:
        return state_of(self._optimizer, self._whole(), group.rank(), group.world_size())

    def restore(self, saved: SavedState) -> None:
        for name, parameter in self._parameters.items():
            restore_tensor(self._optimizer, parameter, saved, name)

    def _whole(self) -> list[Shard]:
        return [Shard(name, tuple(p.shape), 0, p) for name, p in self._parameters.items()]

    def _sparse_tables(self, device: torch.device) -> set[Tensor]:
        return {table.weight for table in make_embeddings_sparse(self.objective, device)}

    def _prepare_sum(self) -> None:
        size = sum(parameter.numel() for parameter in self._dense)
        self._buckets = Buckets(self._dense, self._gradients[:size])

    def _sum_over_workers(
        self, totals: Tensor, looked_up: dict[Tensor, Tensor]
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Return the totals and the gradients. That of a table may be its `looked_up` rows."""
        gradients = self._views | {
            t: self._views[t].index_select(0, r) for t, r in looked_up.items()
        }
        for table in self._row_flags:
            group.sum_in_place(gradients[table])
        totals = group.sum_in_place(totals.to(self._gradients.device, copy=True))
        self._buckets.wait()
        return totals, gradients

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def _clear_gradients(self) -> None:
        self._gradients.zero_()
        for parameter, view in self._views.items():
            parameter.grad = view


def make_embeddings_sparse(model: nn.Module, device: torch.device) -> list[nn.Embedding]:
    """Use sparse gradients, to avoid zeroing and adding a whole table for every micro-batch."""
    # Only in transformers' models: other code may read a table's gradient and expect it dense.
    owners = [m for m in model.modules() if type(m).__module__.startswith("transformers.")]
    tables = [child for m in owners for child in m.children() if type(child) is nn.Embedding]
    tables = [t for t in tables if device.type == "cpu" and not t.scale_grad_by_freq]
    for table in tables:
        table.sparse = True
    return tables


def _mark_used(used: list[bool], index: int, _parameter: Tensor) -> None:
    used[index] = True


def _mark_rows(flags: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        # The public accessor would first add up repeated rows, which is slow.
        flags[gradient._indices()[0] if gradient.is_sparse else slice(None)] = 1
