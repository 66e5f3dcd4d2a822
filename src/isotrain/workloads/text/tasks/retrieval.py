"""Rank passages for queries: the loss of a step, and the scores of an evaluation.

A passage's key is equal for all its copies, and is 0 for a slot that holds none.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from isotrain.strategies.objective import CoupledLoss

_SCORES_AT_ONCE = 2**24
_CUTOFF = 10


def in_batch_loss(scale: float, rows: Mapping[str, Tensor]) -> CoupledLoss:
    """The scores are computed in blocks, and again for the gradient, so few exist at once."""
    passages, keys = rows["passages"].flatten(0, 1), rows["keys"]
    every_key = keys.flatten()

    def block(queries: Tensor, own: Tensor) -> Tensor:
        hidden = (every_key == every_key[own, None]) | (every_key == 0)
        scores = (scale * queries @ passages.T).masked_fill(
            hidden.scatter(1, own[:, None], False), -torch.inf
        )
        return cross_entropy(scores, own, reduction="none")

    own = torch.arange(len(keys), device=keys.device) * keys.shape[1]
    size = max(1, _SCORES_AT_ONCE // len(passages))
    blocks = zip(rows["queries"].split(size), own.split(size), strict=True)
    losses = torch.cat([checkpoint(block, *each, use_reentrant=False) for each in blocks])
    return CoupledLoss(losses.mean(), losses.detach())


@dataclass(frozen=True)
class Retrieval:
    """What each distinct query found. The queries are in the order of their keys."""

    asked: Tensor
    """For each example, its query."""
    losses: Tensor
    """Each example's."""
    loss_sum: float
    ranks: Tensor
    """That of the query's best positive, from 1."""
    gains: Tensor
    rivals: Tensor
    """The key of the nearest passage that is not one of the query's positives."""
    similarities: Tensor
    """Those of the rival and of the best positive."""
    passages: int

    def scores(self) -> dict[str, float]:
        ranks = self.ranks.double()
        return {
            "loss": self.loss_sum / len(self.asked),
            "recall_at_1": float((ranks == 1).double().mean()),
            "mrr": float((1 / ranks).mean()),
            "ndcg_at_10": float(self.gains.mean()),
            "passages": self.passages,
        }


def retrieve(outputs: Mapping[str, Tensor], scale: float) -> Retrieval:
    """Rank every distinct passage for every distinct query, which may have several positives."""
    passage_keys, passages = _distinct(outputs["passage_keys"], outputs["passages"])
    query_keys, queries = _distinct(outputs["query_keys"], outputs["queries"])
    asked = torch.searchsorted(query_keys, outputs["query_keys"])
    wanted = torch.searchsorted(passage_keys, outputs["positives"].contiguous())
    top, size = min(_CUTOFF, len(passages)), max(1, _SCORES_AT_ONCE // len(passages))
    discounts = 1 / torch.arange(2, top + 2).log2()
    loss, losses = 0.0, torch.zeros(len(asked))
    first_ranks, gains, rivals, similarities = [], [], [], []
    for start in range(0, len(queries), size):
        scores = scale * queries[start : start + size] @ passages.T
        inside = (start <= asked) & (asked < start + size)
        pairs = asked[inside] - start, wanted[inside]
        losses[inside] = own = -scores.log_softmax(1)[pairs]
        loss += float(own.sum())
        relevant = torch.zeros_like(scores, dtype=torch.bool).index_put_(pairs, torch.tensor(True))
        # A tie counts against the model. Otherwise one vector for every text would be perfect.
        best = scores.masked_fill(~relevant, -torch.inf).amax(1, keepdim=True)
        first_ranks.append(1 + (~(scores < best) & ~relevant).sum(1))
        nearest, rival = scores.masked_fill(relevant, -torch.inf).max(1)
        rivals.append(passage_keys[rival])
        similarities.append(torch.stack([nearest, best[:, 0]], 1) / scale)
        lowered = torch.where(relevant, scores.nextafter(torch.tensor(-torch.inf)), scores)
        found = relevant.gather(1, lowered.topk(top).indices)
        ideal = discounts.cumsum(0)[relevant.sum(1).clamp(max=top) - 1]
        gains.append((found * discounts).sum(1) / ideal)
    return Retrieval(
        asked=asked,
        losses=losses,
        loss_sum=loss,
        ranks=torch.cat(first_ranks),
        gains=torch.cat(gains),
        rivals=torch.cat(rivals),
        similarities=torch.cat(similarities),
        passages=len(passages),
    )


def _distinct(keys: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys, and the vector of each one's first copy."""
    distinct, first = np.unique(keys.numpy(), return_index=True)
    return torch.from_numpy(distinct), vectors[first]
