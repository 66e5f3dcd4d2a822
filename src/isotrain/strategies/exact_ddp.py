"""`ddp` whose result has the same bits on any number of workers."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from isotrain.strategies import exact
from isotrain.strategies.base import Setup, uncached_casts
from isotrain.strategies.blocks import copy_views, find_blocks
from isotrain.strategies.ddp import Replicated
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.strategies.ordered_sum import OrderedBuckets, sum_totals
from isotrain.strategies.state_hash import StateSums, sum_state
from isotrain.workers import group


class ExactReplicated(Replicated):
    """The flat buffer holds one micro-batch's gradient, and is sent after each.

    A sparse table's part of it holds the step's sum, to which every worker adds everyone's rows.
    """

    _buckets: OrderedBuckets

    def __init__(self, setup: Setup) -> None:
        self._losses: list[Tensor] = []
        self._rounds_left = True
        self._looked_up: dict[Tensor, Tensor] = {}
        super().__init__(exact.prepared(setup))
        exact.group_gradients_by_block(self.objective.model)
        for block in find_blocks(self.objective.model).values():
            block.register_forward_hook(copy_views)  # As under fsdp: kernels depend on strides.
        self._undo = ExitStack()
        self._undo.enter_context(exact.deterministic_kernels())

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        # With the cache, the gradients of a weight that is used twice would be added in bf16.
        with uncached_casts(self._gradients.device):
            return super().forward(batch, info)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self._buckets.send_during(loss.backward, loss)
        self._end_round(loss.detach(), more=not last)

    def finish_passes(self) -> None:
        while self._rounds_left:
            self._end_round(self._gradients.new_zeros(()), more=False)

    def discard_gradients(self) -> bool:
        return False  # Passes of another size would round differently.

    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        with exact.threads_for_update(self._rule):
            return super().update(learning_rate, totals, divisor)

    def state_sums(self) -> StateSums:
        return sum_state(self._whole(), self._gradients.device, replicated=True)

    def close(self) -> None:
        self._undo.close()

    def _sparse_tables(self, device: torch.device) -> set[Tensor]:
        return exact.sparse_tables(self.objective.model, device)

    def _prepare_sum(self) -> None:
        self._dense_gradients = self._gradients[: sum(p.numel() for p in self._dense)]
        for parameter in self._dense:
            parameter.register_hook(_coalesced)  # A tied table's gradient can be sparse.
        self._buckets = OrderedBuckets(self._dense, self._dense_gradients)

    def _end_round(self, loss: Tensor, *, more: bool) -> None:
        self._buckets.wait()
        self._losses.append(loss)
        if group.world_size() > 1:
            anyone = torch.tensor(int(more), device="cpu")  # So that no one waits for a GPU.
            more = bool(group.sum_in_place(anyone))
        self._rounds_left = more
        if more:
            self._dense_gradients.zero_()
        # Tables are sparse only on a CPU.
        for pieces in group.gather(self._take_rows()) if self._row_flags else ():
            for table, piece in zip(self._row_flags, pieces, strict=True):
                if piece is not None:
                    self._views[table].index_add_(0, *map(torch.from_numpy, piece))

    def _take_rows(self) -> list[Any]:
        """For each table, the rows that this round looked up and their gradients, or None."""
        pieces: list[Any] = []
        for table in self._row_flags:
            gradient, table.grad = table.grad, None
            if gradient is None:
                pieces.append(None)
                continue
            rows = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
            pieces.append((rows.indices()[0].numpy(), rows.values().numpy()))
        return pieces

    def _sum_over_workers(
        self, totals: Tensor, looked_up: dict[Tensor, Tensor]
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        self._buckets.collect()
        self._looked_up = looked_up
        rows = {t: self._views[t].index_select(0, r) for t, r in looked_up.items()}
        return sum_totals(totals.to(self._gradients.device), self._losses), self._views | rows

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        pairs = zip(self._views, gradients, strict=True)
        norms = [exact.norm_of(gradient, is_table=p in self._row_flags) for p, gradient in pairs]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm

    def _clear_gradients(self) -> None:
        self._losses, self._rounds_left = [], True
        self._dense_gradients.zero_()
        for parameter, view in self._views.items():
            parameter.grad = None if parameter in self._row_flags else view
            if parameter in self._looked_up:
                view.index_fill_(0, self._looked_up[parameter], 0)
            elif parameter in self._row_flags:
                view.zero_()


def _coalesced(gradient: Tensor | None) -> Tensor | None:
    return gradient.coalesce() if gradient is not None and gradient.is_sparse else None
