"""`ddp` with gradients summed as integers, so that the order of the sum can't change the result."""

import os
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from isotrain.errors import DivergedError, InputError
from isotrain.strategies.base import Setup
from isotrain.strategies.ddp import Replicated
from isotrain.strategies.state_hash import StateSums, sum_state
from isotrain.system.overrides import environment, replaced
from isotrain.workers import group

_SCALE = 2.0**40
"""A power of two, so scaling the loss by it changes only the gradients' exponents."""
_LIMIT = 2.0**62


class Exact(Replicated):
    """A micro-batch's gradient is the same on any worker, so only the sum has to be made exact."""

    def __init__(self, setup: Setup) -> None:
        self._undo = ExitStack()
        super().__init__(setup)
        _refuse_running_statistics(self.objective.model)
        self._use_deterministic_kernels()

    def _prepare_sum(self) -> None:
        device = self._gradients.device
        sizes = [parameter.numel() for parameter in self._dense]
        self._shared = torch.zeros(sum(sizes) + 1, dtype=torch.int64, device=device)
        *sections, self._loss = self._shared.split([*sizes, 1])
        self._sections = dict(zip(self._dense, sections, strict=True))
        self._tables = {t: torch.zeros_like(t, dtype=torch.int64) for t in self._row_flags}
        self._written: set[Tensor] = set()
        self._peaks: list[list[Tensor]] = [[] for _ in range(len(self._views) + 1)]
        for index, parameter in enumerate(self._views):
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, index))

    def backward(self, loss: Tensor, *, last: bool) -> None:
        scaled = loss * _SCALE
        self._peaks[-1].append(scaled.detach().float().abs())
        self._loss += scaled.detach().long()
        scaled.backward()

    def finish_passes(self) -> None:
        """Nothing is sent before the update."""

    def discard_gradients(self) -> bool:
        return False  # Passes of another size would round differently.

    def state_sums(self) -> StateSums:
        return sum_state(self._whole(), self._gradients.device, replicated=True)

    def close(self) -> None:
        self._undo.close()

    def _take_gradient(self, index: int, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        table = self._tables.get(parameter)
        if gradient.is_sparse and table is not None:
            # The public accessors would first add up repeated rows in floats, more slowly.
            rows, values = gradient._indices()[0], gradient._values()
            self._peaks[index].append(values.abs().sum(0).max())
            table.index_add_(0, rows, values.long())
            return
        gradient = gradient.to_dense()
        if gradient.numel():
            lowest, highest = gradient.aminmax()
            self._peaks[index].append(highest.maximum(-lowest))
        if table is not None:
            table.add_(gradient.long())
        elif parameter in self._written:
            self._sections[parameter].add_(gradient.flatten().long())
        else:
            # Overwriting the last step's sum is faster than clearing it and adding to it.
            self._sections[parameter].copy_(gradient.flatten())
            self._written.add(parameter)

    def _sum_over_workers(
        self, totals: Tensor, looked_up: dict[Tensor, Tensor]
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        totals = self._sum_totals_and_check_range(totals.to(self._shared.device))
        for parameter in self._sections.keys() - self._written:
            self._sections[parameter].zero_()
        self._written.clear()
        group.sum_in_place(self._shared)
        for parameter, section in self._sections.items():
            self._views[parameter].view(-1).copy_(section).mul_(1 / _SCALE)
        for parameter, table in self._tables.items():
            view, rows = self._views[parameter], looked_up.get(parameter)
            if rows is None:
                view.copy_(group.sum_in_place(table)).mul_(1 / _SCALE)
                table.zero_()
            else:
                sums = group.sum_in_place(table.index_select(0, rows))
                view.zero_().index_copy_(0, rows, sums.float() / _SCALE)
                table.index_fill_(0, rows, 0)
        totals[0] = self._loss[0] / _SCALE
        self._loss.zero_()
        # Measure whole tables: the rounding of the norm is part of the result.
        return totals, self._views

    def _sum_totals_and_check_range(self, totals: Tensor) -> Tensor:
        """Check the floats that were summed, since integers have no NaN and overflow silently."""
        zero = totals.new_zeros(())
        bounds = torch.stack([sum(peaks, zero) for peaks in self._peaks])
        self._peaks = [[] for _ in self._peaks]
        summed = group.sum_in_place(torch.cat([totals, bounds]))
        bounds = summed[len(totals) :]
        if not (bounds < _LIMIT).all():
            worst = int(bounds.nan_to_num(torch.inf).argmax())
            name = [*(f"the gradient of {name}" for name in self._parameters), "the loss"][worst]
            raise DivergedError(
                f"Training diverged: {name} reached {float(bounds[worst]) / _SCALE:g}, and --exact "
                f"can only sum finite values up to {_LIMIT / _SCALE:g}. Nothing from that step was "
                "saved, and earlier checkpoints are intact. Start a run with a lower "
                "--learning-rate, or with smaller targets."
            )
        return summed[: len(totals)]

    def _clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def _use_deterministic_kernels(self) -> None:
        workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self._undo.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
        self._undo.enter_context(replaced(torch.backends.cudnn, "benchmark", False))
        # Filling new tensors takes time, and only exposes kernels that read uninitialised memory.
        self._undo.enter_context(
            replaced(torch.utils.deterministic, "fill_uninitialized_memory", False)
        )
        self._undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)


def _refuse_running_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            raise InputError(
                f"--exact can't train this model: the running statistics of {name} depend on "
                "which micro-batches a worker sees. Use a norm without them, or drop --exact."
            )
