"""Dropout whose masks belong to rows, so that they don't depend on how a step is cut into passes.

Whether an element is dropped follows from its row's seed, the number of dropout calls before it,
its attention head, its position in the row and its feature. For speed, the first four are hashed to
an offset in a fixed table of random decisions, and the features take the decisions that follow.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from isotrain.engine.feed import to_device
from isotrain.engine.seeds import scrambled
from isotrain.errors import RunError
from isotrain.models.attention import attention_weights, weighted_values
from isotrain.system.overrides import replaced

_OFFSET_BITS = 20
_STOCK_DROPOUT, _STOCK_ATTENTION = functional.dropout, functional.scaled_dot_product_attention
_active: ContextVar["RowMasks | None"] = ContextVar("row_masks", default=None)


class RowMasks:
    """The dropout masks of one forward pass, whose rows are padded on the right."""

    def __init__(
        self, row_seeds: NDArray[np.uint64], device: torch.device, starts: ArrayLike = 0
    ) -> None:
        """If each sequence is only a span of its row, `starts` has their first positions."""
        self._row_seeds, self._device, self.rows = row_seeds, device, len(row_seeds)
        self._starts = np.reshape(starts, (-1, 1))
        self._keys: dict[int, Tensor] = {}
        self.sites = 0
        """Counts the dropout calls so far."""
        self.packed_keys: Tensor | None = None
        """If the rows are joined without padding, the key of each token."""

    @contextmanager
    def applied(self, sites: int = 0) -> Iterator[None]:
        """Use these masks for all of torch's dropout in this thread, attention's included."""
        self.sites, token = sites, _active.set(self)
        try:
            with (
                replaced(functional, "dropout", _dropout),
                replaced(functional, "scaled_dot_product_attention", _attention),
            ):
                yield
        finally:
            _active.reset(token)

    def of_sequences(self, rows: ArrayLike, parts: ArrayLike) -> "RowMasks":
        # Hashed twice, so that a sequence's seed is not the key of one of its row's positions.
        seeds = scrambled(scrambled(self._row_seeds[np.asarray(rows)], parts), 0)
        return RowMasks(seeds, self._device)

    def of_spans(self, rows: ArrayLike, starts: ArrayLike) -> "RowMasks":
        return RowMasks(self._row_seeds[np.asarray(rows)], self._device, starts)

    def keys(self, width: int) -> Tensor:
        """A random number of 31 bits for each row and position."""
        if width not in self._keys:
            positions = self._starts + np.arange(width)
            hashes = scrambled(self._row_seeds[:, None], positions) >> np.uint64(33)
            self._keys[width] = to_device(torch.from_numpy(hashes.view(np.int64)), self._device)
        return self._keys[width]

    def next_site(self, heads: int) -> Tensor:
        """The hash multipliers of the next dropout call, as (heads, 1)."""
        self.sites += 1
        return _multipliers(self.sites, heads, self._device)

    def by_row(self, values: Tensor) -> Tensor | None:
        """View `values` as (rows, heads, positions, features), or None if rows don't come first."""
        rows = self.rows
        if values.ndim < 2 or len(values) % rows:
            return None
        if values.ndim == 2:
            return values.reshape(rows, 1, -1, values.shape[-1])
        return values.reshape(rows, -1, *values.shape[-2:])

    def drop(self, values: Tensor, rate: float) -> Tensor:
        if self.packed_keys is not None and values.shape[:-1].numel() == self.packed_keys.numel():
            return dropped(values, rate, self.packed_keys, self.next_site(1))
        if (rows := self.by_row(values)) is None:
            raise RunError(
                f"The model applied dropout to a tensor of shape {tuple(values.shape)}, which "
                f"doesn't hold the pass's {self.rows} rows. Set its dropout rates to 0."
            )
        return dropped(values, rate, self.keys(rows.shape[2]), self.next_site(rows.shape[1]))


def active_masks() -> RowMasks | None:
    return _active.get()


def masks_of_sequences(rows: ArrayLike, parts: ArrayLike) -> AbstractContextManager[None]:
    """For a forward pass whose sequences are not one to a row, such as both answers of each pair.

    Each sequence has its row's position in the pass, and a number of its own within that row.
    """
    masks = _active.get()
    return masks.of_sequences(rows, parts).applied() if masks else nullcontext()


def masks_of_spans(rows: ArrayLike, starts: ArrayLike) -> AbstractContextManager[None]:
    """For a forward pass on spans of the rows. Each token keeps the key that it has in its row."""
    masks = _active.get()
    return masks.of_spans(rows, starts).applied() if masks else nullcontext()


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """For `torch.utils.checkpoint`: a block that is recomputed meets the masks that it had."""
    masks = _active.get()
    return nullcontext(), masks.applied(masks.sites) if masks else nullcontext()


def dropped(values: Tensor, rate: float, keys: Tensor, multipliers: Tensor) -> Tensor:
    """`values` is in the order (rows, heads, positions, features). `keys` is (rows, positions)."""
    # Multiply-shift hashing. The product has at most 63 bits.
    offsets = (keys[:, None] * multipliers).bitwise_right_shift_(_OFFSET_BITS)
    offsets = offsets.bitwise_and_(2**_OFFSET_BITS - 1).flatten()
    width = values.shape[-1]
    laps = 1 + math.ceil(width / 2**_OFFSET_BITS)
    apply: Callable[..., Tensor] = _Masked.apply
    return apply(values, _table(rate, laps, values.device).unfold(0, width, 1), offsets)


class _Masked(torch.autograd.Function):
    """Looks the mask up again in the backward pass, so that it needs no memory in between."""

    @staticmethod
    def forward(context: Any, values: Tensor, windows: Tensor, offsets: Tensor) -> Tensor:
        context.windows, context.offsets = windows, offsets
        return _masked(values, windows, offsets)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _masked(gradient, context.windows, context.offsets), None, None


def _masked(values: Tensor, windows: Tensor, offsets: Tensor) -> Tensor:
    # Not a view of another tensor, so that the model may go on to change it in place.
    factors = windows.new_empty(values.shape)
    torch.index_select(windows, 0, offsets, out=factors.view(-1, values.shape[-1]))
    result = factors if values.dtype == factors.dtype else values.new_empty(values.shape)
    return torch.mul(values, factors, out=result)


@cache
def _table(rate: float, laps: int, device: torch.device) -> Tensor:
    """Zeros at exactly the given rate, and otherwise the factor that keeps the mean at 1."""
    size = 2**_OFFSET_BITS
    zeros = round(rate * size)
    factors = np.full(size, size / max(size - zeros, 1), np.float32)
    if zeros:
        numbers = scrambled(np.uint64(0), np.arange(size))
        factors[numbers <= np.partition(numbers, zeros - 1)[zeros - 1]] = 0
    table: Tensor = to_device(torch.from_numpy(factors), device)
    return table.repeat(laps)


@cache
def _multipliers(site: int, heads: int, device: torch.device) -> Tensor:
    # A head's number doesn't depend on `heads`, which in Longformer grows with a pass's width.
    numbers = scrambled(scrambled(1, [site]), np.arange(heads)) >> np.uint64(32) | np.uint64(1)
    multipliers: Tensor = to_device(torch.from_numpy(numbers.view(np.int64)[:, None]), device)
    return multipliers


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or not p or not input.numel():
        return input
    result: Tensor = _drop(input, p)
    return input.copy_(result) if inplace else result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _drop(values: Tensor, rate: float) -> Tensor:
    masks = _active.get()  # None in the threads of a program that calls `isotrain.train`.
    return masks.drop(values, rate) if masks else _STOCK_DROPOUT(values, rate)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernels draw masks of their own, so attention with dropout is spelt out."""
    if not dropout_p:
        return _STOCK_ATTENTION(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    weights = attention_weights(query, key, attn_mask, scale)
    return weighted_values(_dropout(weights, dropout_p), value)
