"""Faster ways to compute what a transformers model computes, for the families in `families.py`."""

from typing import TYPE_CHECKING, Any

from isotrain.models.fast.families import family_of
from isotrain.models.fast.output_layer import NextTokenLoss
from isotrain.models.fast.products import reroute_linear_layers

if TYPE_CHECKING:
    from isotrain.models.fast.packer import Packer

_PACKER, _LOSS = "isotrain_packer", "isotrain_next_token_loss"


def speed_up(model: Any, device_type: str) -> None:
    """Patch this instance. Afterwards, call it through `packer_of` or `next_token_loss_of`."""
    from isotrain.models.fast.packer import Packer  # Slow to import, and only workers need it.

    stock = model.get_base_model() if hasattr(model, "get_base_model") else model
    family = family_of(stock)
    if family is None or (family.decoder and not NextTokenLoss.suits(stock)):
        return
    if family.decoder:
        setattr(model, _LOSS, NextTokenLoss(stock))
    if device_type == "cpu":  # A GPU already has fused kernels for padded attention and dropout.
        if Packer.suits(stock):
            setattr(model, _PACKER, Packer(stock, family))
        reroute_linear_layers(stock)


def packer_of(model: Any) -> "Packer | None":
    packer: Packer | None = vars(model).get(_PACKER)
    return packer


def next_token_loss_of(model: Any) -> NextTokenLoss | None:
    loss: NextTokenLoss | None = vars(model).get(_LOSS)
    return loss
