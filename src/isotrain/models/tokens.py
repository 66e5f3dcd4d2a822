"""Embedding tables: find the rows that were never trained, and give new rows a start."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.engine.seeds import derive

_NEGLIGIBLE = 0.05
"""A length or a distance below this share of the median row's length counts as zero."""
_SAMPLED_COLUMNS = 128
_SAMPLED_ROWS = 4096
_NOISE = 0.1


def embedding_tables(model: Any) -> dict[str, Any]:
    """The input embeddings and, for a language model, the output layer, by name in that order."""
    names = {module: name for name, module in model.named_modules()}
    try:
        tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:  # Character models have no table.
        return {}
    return {names[t]: t for t in tables if isinstance(t, nn.Embedding | nn.Linear)}


def are_tied(tables: dict[str, Any]) -> bool:
    return len({id(table.weight) for table in tables.values()}) < len(tables)


def untrained_rows(
    weight: Tensor, used: Collection[int], special: Collection[int]
) -> tuple[set[int], set[int]]:
    """Return the `used` rows that are blank, and those that copy another row or the mean.

    Tokens that pretraining never saw all get the same gradients, so they end up almost equal.
    Searching for near copies is slow, so it is done only for the `special` tokens.
    """
    rows = weight.detach()[:, :: -(-weight.shape[1] // _SAMPLED_COLUMNS)].float()
    lengths = rows.norm(dim=1)
    negligible = _NEGLIGIBLE * lengths[lengths > 0].median().nan_to_num()
    blank = (lengths <= negligible).tolist()
    values = np.ascontiguousarray(rows.numpy())
    as_bytes = values.view(f"V{values[0].nbytes}")[:, 0]
    _, kinds, counts = np.unique(as_bytes, return_inverse=True, return_counts=True)
    copied = counts[kinds] > 1
    # A token that was added and never seen is still where it started, at the mean of the others.
    from_mean = (rows - rows.mean(0)).norm(dim=1)
    near_mean = (from_mean <= 2 * _NOISE * from_mean.median()).numpy()
    for batch in torch.tensor(sorted({*used} & {*special}), dtype=torch.int64).split(256):
        copied[batch.numpy()] |= near_mean[batch.numpy()]
        # Each row is near to itself.
        copied[batch.numpy()] |= ((torch.cdist(rows[batch], rows) <= negligible).sum(1) > 1).numpy()
    return {row for row in used if blank[row]}, {row for row in used if copied[row]}


def grow(model: Any, size: int) -> None:
    """Give the tables `size` rows. Call `start_rows` for the new ones."""
    stored = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(size, mean_resizing=False)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        # An adapter doesn't hold the bias, so use the value that transformers gives by default.
        bias.data[stored:] = float(bias.data[:stored].double().numpy().mean())


def start_rows(model: Any, rows: dict[str, list[int]], seed: int) -> None:
    """Set these rows of each named table to the mean of its other rows, with a little noise.

    NumPy sums on one thread, so every worker and the export get the same values.
    """
    for name, tokens in rows.items():
        weight = model.get_submodule(name).weight
        others = np.setdiff1d(np.arange(len(weight)), tokens)
        sample = weight.data[others[:: -(-len(others) // _SAMPLED_ROWS)]].double().numpy()
        generators = (np.random.default_rng(derive(seed, name, token)) for token in tokens)
        noise = np.stack([generator.standard_normal(weight.shape[1]) for generator in generators])
        values = torch.from_numpy(sample.mean(0) + _NOISE * sample.std(0) * noise)
        weight.data = weight.data.index_copy(0, torch.tensor(tokens), values.to(weight.dtype))
