"""Pad rows into a batch, run a model on it, and score its tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from isotrain.engine.evaluation import Evaluation
from isotrain.models.fast import packer_of

Batch = dict[str, Any]

IGNORED = -100
"""The label of a position that has no loss."""


def pad(rows: Sequence[Any], filler: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def logits_of(model: Any, batch: Batch, device: torch.device | None = None) -> Tensor:
    """Run the model, and return its logits in fp32. One without a head gives its last states."""
    names = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", "pixel_values")
    inputs = {name: batch[name].to(device) for name in names if name in batch}
    if packer := packer_of(model):
        return packer.logits(batch | inputs).float()
    if getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    output = model(**inputs)
    logits: Tensor = output.logits if "logits" in output else output.last_hidden_state
    return logits.float()


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of padded rows, and each row's part of it, without a gradient."""
    scores, wanted = logits.flatten(0, 1).log_softmax(-1), targets.flatten()
    each = nll_loss(scores.detach(), wanted, reduction="none")
    return nll_loss(scores, wanted, reduction="sum"), each.view(len(logits), -1).sum(1)


def sum_by_row(losses: Tensor, batch: Batch) -> Tensor:
    """Add up the losses of the batch's "supervised" positions, for each row."""
    ids = batch["input_ids"]
    padded = losses.new_zeros(ids.numel()).index_copy_(0, batch["supervised"], losses.detach())
    return padded.view_as(ids).sum(1)


def perplexity(evaluation: Evaluation) -> dict[str, float]:
    value = math.exp(evaluation.loss) if evaluation.loss < 700 else math.inf
    return {"perplexity": value, "tokens": round(evaluation.target_count)}
