"""Convert between a padded batch and a packed one, whose rows are joined without padding.

Every index is worked out on the host, from the rows' lengths, so nothing waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.engine.feed import to_device
from isotrain.engine.order import Indices

_GROUP_COST = {"cpu": 2**11, "cuda": 2**21}
"""The pairs of a query and a key that take as long as the calls for one more group of rows."""
MOST_PADDING = 3
"""No document is padded to more than this many times its length."""


@dataclass(frozen=True)
class Group:
    """Consecutive rows of similar length. Attention pads them to the longest."""

    rows: slice
    width: int
    real: Tensor | None
    """A (rows, width) mask that is False at padding, or None if no row is padded."""


def token_places(lengths: Indices, shared: Indices) -> Indices:
    """Each token's place in the pack, as (rows, width). Padding has that of its row's last one."""
    columns = np.arange(lengths.max())
    is_shared = columns < shared[:, None]
    places = np.cumsum((columns < lengths[:, None]) & ~is_shared).reshape(is_shared.shape) - 1
    return np.where(is_shared, np.roll(places, 1, axis=0), places)


class Pack:
    def __init__(
        self, lengths: Indices, device: torch.device, shared: Indices | None = None
    ) -> None:
        """`lengths` are those of a batch's rows, which are padded on the right to the longest.

        A decoder's row may start with `shared` tokens of the row before it, if that row shares
        none itself. The pack then holds those tokens once.
        """
        self.rows, self.width, self.device = len(lengths), int(lengths.max()), device
        shared = np.zeros_like(lengths) if shared is None else shared
        places, self._shares = token_places(lengths, shared), bool(shared.any())
        is_token = np.arange(self.width) < lengths[:, None]
        is_own = is_token & (np.arange(self.width) >= shared[:, None])
        mask: Tensor = to_device(torch.from_numpy(is_token), device)
        self.groups: list[Group] = []
        sources, real = [], []
        edges = _group_edges(lengths, _GROUP_COST.get(device.type, _GROUP_COST["cuda"]))
        for rows in (slice(*pair) for pair in pairwise(edges)):
            width = int(lengths[rows].max())
            sources.append(places[rows, :width].ravel())
            real.append(is_own[rows, :width].ravel())
            full = is_token[rows, :width].all()
            self.groups.append(Group(rows, width, None if full else mask[rows, :width]))
        self._repeats_tokens = self._shares or any(group.real is not None for group in self.groups)

        slots = np.flatnonzero(np.concatenate(real))
        indices = [places[:, 0], np.flatnonzero(is_own), np.concatenate(sources), slots]
        together: Tensor = to_device(torch.from_numpy(np.concatenate(indices)), device)
        parts = together.split([len(each) for each in indices])
        self.first_tokens, self._tokens, self._sources, self._real_slots = parts

    def packed(self, padded: Tensor) -> Tensor:
        """Turn (rows, width) into (1, tokens)."""
        return padded.flatten().index_select(0, self._tokens)[None]

    def padded(self, packed: Tensor) -> Tensor:
        """Turn (1, tokens, ...) into (rows, width, ...), with zeros for padding."""
        zeros = packed.new_zeros(self.rows * self.width, *packed.shape[2:])
        padded = zeros.index_copy(0, self._tokens, packed[0])
        return padded.view(self.rows, self.width, *packed.shape[2:])

    def positions(self) -> Tensor:
        """Each token's position in its sequence, as (1, tokens)."""
        return self.packed(torch.arange(self.width, device=self.device).expand(self.rows, -1))

    def grouped(self, padded: Tensor) -> list[Tensor]:
        """Each group's part of a (rows, width) tensor."""
        return [padded[group.rows, : group.width] for group in self.groups]

    def split(self, packed: Tensor) -> list[Tensor]:
        """Turn (tokens, ...) into (rows, width, ...) per group. Padding repeats a real token."""
        pad: Callable[..., Tensor] = _Padded.apply
        if self._shares:  # A shared token gets a gradient from both of its rows.
            slots = packed.index_select(0, self._sources)
        else:
            slots = pad(packed, self._sources, self._real_slots) if self._repeats_tokens else packed
        sizes = [(group.rows.stop - group.rows.start) * group.width for group in self.groups]
        parts = slots.split(sizes) if len(sizes) > 1 else [slots]
        pairs = zip(parts, self.groups, strict=True)
        return [part.unflatten(0, (-1, group.width)) for part, group in pairs]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        flat = [part.flatten(0, 1) for part in parts]
        slots = torch.cat(flat) if len(flat) > 1 else flat[0]
        return slots.index_select(0, self._real_slots) if self._repeats_tokens else slots


class DocumentPack(Pack):
    """A decoder's pack whose sequences are the documents within the rows.

    The tokens keep their order. Only attention sees them sorted by their documents' lengths.
    """

    def __init__(self, lengths: Indices, device: torch.device, documents: Indices) -> None:
        """`documents` has the length of each, in the order of the tokens."""
        super().__init__(lengths, device)
        firsts, order = documents.cumsum() - documents, np.argsort(-documents, kind="stable")
        positions = np.arange(documents.sum()) - np.repeat(firsts, documents)
        firsts, documents = firsts[order], documents[order]
        self.groups, sources, real = [], [], []
        for rows in (slice(*pair) for pair in pairwise(_document_edges(documents, device))):
            columns, own = np.arange(documents[rows.start]), documents[rows, None]
            sources.append(firsts[rows, None] + np.minimum(columns, own - 1))
            real.append(columns < own)
            self.groups.append(Group(rows, len(columns), None))  # A causal mask hides the padding.
        slots = np.concatenate(sources, axis=None)
        real_slots = np.flatnonzero(np.concatenate(real, axis=None))
        indices = [slots, real_slots[slots[real_slots].argsort()], positions]
        together: Tensor = to_device(torch.from_numpy(np.concatenate(indices)), device)
        self._sources, self._real_slots, self._positions = together.split([*map(len, indices)])
        self._repeats_tokens = True

    def positions(self) -> Tensor:
        positions: Tensor = self._positions[None]
        return positions

    def grouped(self, padded: Tensor) -> list[Tensor]:
        return self.split(self.packed(padded)[0])


class _Padded(torch.autograd.Function):
    """Padding affects no real token, so its gradient is 0 and needn't be added to its source's."""

    @staticmethod
    def forward(context: Any, packed: Tensor, sources: Tensor, real_slots: Tensor) -> Tensor:
        context.real_slots = real_slots
        return packed.index_select(0, sources)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.real_slots), None, None


def _document_edges(lengths: Indices, device: torch.device) -> list[int]:
    """Like `_group_edges`, which saves time, but with a bound on the memory that padding takes."""
    edges, cost = [0], _GROUP_COST.get(device.type, _GROUP_COST["cuda"])
    while (start := edges[-1]) < len(lengths):
        rest = lengths[start:]
        alike = rest[rest * MOST_PADDING >= rest[0]]
        edges += [start + edge for edge in _group_edges(alike, cost)[1:]]
    return edges


def _group_edges(lengths: Indices, group_cost: int) -> list[int]:
    """Split where it saves the most padding, for as long as the saving pays for another group."""
    longest_from_here = np.maximum.accumulate(lengths[::-1])[::-1]
    savings = np.arange(len(lengths), 0, -1) * (lengths.max() ** 2 - longest_from_here**2)
    edge = int(savings.argmax())
    if savings[edge] <= group_cost:
        return [0, len(lengths)]
    rest = _group_edges(lengths[edge:], group_cost)
    return _group_edges(lengths[:edge], group_cost) + [edge + each for each in rest[1:]]
