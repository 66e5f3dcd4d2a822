"""--document-attention: find a block's documents, and run a model on each as if it were alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.engine.feed import to_device
from isotrain.engine.order import Indices
from isotrain.models.dropout import masks_of_spans
from isotrain.models.fast.pack import MOST_PADDING
from isotrain.workloads.text.tasks.batches import Batch

Forward = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
"""Gives values for each position of some padded sequences, and summaries of each sequence."""


def document_starts(ids: NDArray[Any], end: int, *, also_starts: bool) -> Indices:
    """Where a block's documents begin. With `also_starts`, as in OPT, `end` opens each one too."""
    is_end = ids == end
    if also_starts:
        opens = np.append(True, is_end[:-1]) & np.append(~is_end[1:], False)
        is_end &= ~opens
    return np.flatnonzero(np.append(True, is_end[:-1]))


def length_limits(block_size: int, config: Any) -> list[int]:
    """Documents whose lengths lie between two neighbouring limits share a call of the model."""
    limits = [block_size]
    while limits[-1]:
        limits.append(limits[-1] // MOST_PADDING)
    # A LongRoPE model changes its positions for all sequences once one is longer than this.
    rotary = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        limits.append(min(rotary["original_max_position_embeddings"], block_size))
    return sorted(set(limits))


@dataclass(frozen=True)
class _Call:
    """Documents of similar length, padded to the longest."""

    rows: Indices
    starts: Indices
    tokens: Indices
    """Each position's place among the batch's tokens, as (documents, width)."""
    real: NDArray[np.bool_]


def run_by_document(
    forward: Forward, batch: Batch, limits: list[int]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The plain path. Returns `forward`'s values for each target, and each row's summaries."""
    ids = batch["input_ids"]
    predicts = np.zeros(ids.numel(), bool)
    predicts[batch["supervised_on_host"]] = True

    def moved(values: NDArray[Any]) -> Tensor:
        tensor: Tensor = to_device(torch.from_numpy(values), ids.device)
        return tensor

    parts, places, totals = [], [], dict[str, Tensor]()
    for call in _calls(batch, limits):
        inputs = {"input_ids": ids.take(moved(call.tokens)), "attention_mask": moved(call.real)}
        with masks_of_spans(call.rows, call.starts):
            values, summaries = forward(inputs)
        wanted = np.flatnonzero(call.real & predicts[call.tokens])
        parts.append(values.flatten(0, 1).index_select(0, moved(wanted)))
        places.append(call.tokens.ravel()[wanted])
        for name, sums in summaries.items():
            total = totals.get(name, sums.new_zeros(len(ids), *sums.shape[1:]))
            totals[name] = total.index_add(0, moved(call.rows), sums)
    return torch.cat(parts).index_select(0, moved(np.concatenate(places).argsort())), totals


def _calls(batch: Batch, limits: list[int]) -> Iterator[_Call]:
    """Every pass makes the same calls, since the workers of a sharded model must stay in step."""
    lengths, width = batch["documents"], batch["input_ids"].shape[1]
    places = np.flatnonzero(np.arange(width) < batch["lengths"][:, None])
    firsts = places[lengths.cumsum() - lengths]
    # The last call takes the rest, so that no document can be left out.
    for low, high in pairwise([*limits[:-1], np.inf]):
        chosen = (low < lengths) & (lengths <= high)
        # A call that has no documents runs on one token of padding.
        first, length = (firsts[chosen], lengths[chosen]) if chosen.any() else np.zeros((2, 1), int)
        columns = np.arange(max(length.max(), 1))
        tokens = first[:, None] + np.minimum(columns, np.maximum(length - 1, 0)[:, None])
        yield _Call(first // width, first % width, tokens, columns < length[:, None])
