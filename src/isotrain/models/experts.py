"""The balance loss of a mixture of experts (Fedus, Zoph and Shazeer, 2021), over a whole step.

It is the sum, over experts, of the share of tokens sent to each times its mean probability. That
is a product of two means, so the loss of a step is not the mean of its passes' losses.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.strategies.objective import CoupledLoss

_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def balance_coefficient(config: Any) -> float:
    """The weight that the config gives the balance loss, whether or not it turns that loss on."""
    values = (getattr(config.get_text_config(), name, None) for name in _COEFFICIENTS)
    return float(next(filter(None, values), 0))


def wants_router_logits(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def asks_for_balance(config: Any) -> bool:
    return wants_router_logits(config) and bool(balance_coefficient(config))


def balance_summaries(
    config: Any, router_logits: Sequence[Tensor], mask: Tensor
) -> dict[str, Tensor]:
    """Sums over each sequence's tokens and layers. `mask` is 0 at padding."""
    real, config = mask.float()[:, :, None], config.get_text_config()
    top_k = getattr(config, "num_experts_per_tok", None) or config.ffn_config.moe_top_k
    routed = probability = real.new_zeros(())
    for logits in router_logits:
        weights = logits.softmax(-1).view(*mask.shape, -1)
        chosen = torch.zeros_like(weights).scatter_(-1, weights.topk(top_k).indices, 1)
        routed = routed + (chosen * real).sum(1)
        probability = probability + (weights * real).sum(1)
    tokens = real.sum((1, 2)) * len(router_logits)
    return {"routed": routed, "probability": probability, "tokens": tokens}


def balance_loss(coefficient: float, rows: Mapping[str, Tensor]) -> CoupledLoss:
    tokens = rows["tokens"].sum()
    share, probability = (rows[name].sum(0) / tokens for name in ("routed", "probability"))
    return CoupledLoss(coefficient * len(share) * (share * probability).sum())
