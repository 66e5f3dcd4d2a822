"""A hash of the trained weights that is the same however they are sharded.

The weights' bits are laid out as a grid of 32-bit integers. Parameters go in the order of their
names, and each starts a new row. The hash is that of the grid's column sums and row sums, modulo
2^32. A changed weight changes both of its sums, and two weights that swap differ in their row or
in their column. The sums can be added up in any order.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.errors import RunError
from isotrain.strategies.shards import Shard
from isotrain.workers import group

_COLUMNS = 16381
"""A prime, so that the grid's columns don't line up with a matrix's."""
_ROWS_AT_ONCE = {"cpu": 16, "cuda": 2**12}
"""A CPU sums the columns faster while the rows are still in its cache."""


class StateSums(NamedTuple):
    """What the device computes. The host turns it into the hash once the step has finished."""

    grid: Tensor
    """The sums of the columns, and then of the rows."""
    replicas: Tensor
    """If every worker holds all the weights, a checksum of each one's copy."""

    def to_host(self) -> "StateSums":
        return StateSums(*(tensor.to("cpu", non_blocking=True) for tensor in self))

    def digest(self, step: int) -> str:
        """Raises RunError if the workers' copies of the weights differ."""
        copies = self.replicas.tolist()
        if len(set(copies)) > 1:
            usual = max(copies, key=copies.count)
            odd = next(rank for rank, copy in enumerate(copies) if copy != usual)
            raise RunError(
                f"After step {step}, worker {odd} holds other weights than worker "
                f"{copies.index(usual)}. A device may be faulty, the workers' processors may be of "
                "different models, or the model may change its own weights. Nothing from that step "
                "was saved. Resume on other devices, or on fewer."
            )
        return hashlib.sha256(self.grid.numpy().astype("<i4").tobytes()).hexdigest()[:32]


def sum_state(shards: Iterable[Shard], device: torch.device, *, replicated: bool) -> StateSums:
    """All workers call this, each with a shard of every trained parameter, even an empty one."""
    shards = sorted(shards, key=lambda shard: shard.name)
    heights = [math.ceil(math.prod(shard.shape) / _COLUMNS) for shard in shards]
    grid = torch.zeros(_COLUMNS + sum(heights), dtype=torch.int32, device=device)
    columns, *rows = grid.split([_COLUMNS, *heights])
    for shard, own_rows in zip(shards, rows, strict=True):
        for row, column, bits in _rectangles(shard):
            torch.sum(bits, 1, dtype=torch.int32, out=own_rows[row : row + len(bits)])
            columns[column : column + bits.shape[1]].add_(bits.sum(0, dtype=torch.int32))
    if not replicated:
        return StateSums(group.sum_in_place(grid.long()).int(), grid[:0])
    replicas = torch.zeros(group.world_size(), dtype=torch.int64, device=device)
    replicas[group.rank()] = (grid * torch.arange(1, len(grid) + 1, device=device)).sum()
    return StateSums(grid, group.sum_in_place(replicas))


def _rectangles(shard: Shard) -> Iterator[tuple[int, int, Tensor]]:
    """The rest of a row, whole rows, and the start of a row, each with its corner in the grid."""
    bits, start = shard.weights.detach().flatten().view(torch.int32), shard.start
    most = _ROWS_AT_ONCE["cpu" if bits.is_cpu else "cuda"]
    while len(bits):
        row, column = divmod(start, _COLUMNS)
        width = min(_COLUMNS - column, len(bits))
        size = min(len(bits) // width, most) * width if width == _COLUMNS else width
        yield row, column, bits[:size].view(-1, width)
        bits, start = bits[size:], start + size
