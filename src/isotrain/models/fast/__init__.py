"""Faster ways to compute what a transformers model computes, for the families in `families.py`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from isotrain.models.fast.families import family_of
from isotrain.models.fast.norms import fuse_norms
from isotrain.models.fast.output_layer import NextTokenLoss
from isotrain.models.fast.products import reroute_linear_layers

if TYPE_CHECKING:
    from isotrain.models.fast.packer import Packer

_PACKER, _LOSS, _UNDO = "isotrain_packer", "isotrain_next_token_loss", "isotrain_undo"


def speed_up(model: Any) -> None:
    """Patch this instance. Afterwards, call it through `packer_of` or `next_token_loss_of`."""
    from isotrain.models.fast.packer import Packer  # Slow to import, and only workers need it.

    stock = model.get_base_model() if hasattr(model, "get_base_model") else model
    family = family_of(stock)
    if family is None or (family.decoder and not NextTokenLoss.suits(stock)):
        return
    undo = vars(model)[_UNDO] = ExitStack()
    if family.decoder:
        vars(model)[_LOSS] = NextTokenLoss(stock, undo)
    if not depends_on_longest_row(stock.config):
        vars(model)[_PACKER] = Packer(stock, family, undo)
    fuse_norms(stock, undo)
    reroute_linear_layers(stock, undo)


def is_sped_up(model: Any) -> bool:
    return _UNDO in vars(model)


def restore_stock(model: Any) -> None:
    """Undo `speed_up`."""
    vars(model).pop(_UNDO).close()
    for name in (_PACKER, _LOSS):
        vars(model).pop(name, None)


def depends_on_longest_row(config: Any) -> bool:
    """Whether the model changes its rotary embedding or its attention with a batch's width."""
    config = config.get_text_config()
    rotary = str(getattr(config, "rope_parameters", None))
    sparse = getattr(config, "attention_type", None) == "block_sparse"
    return sparse or config.model_type == "reformer" or "dynamic" in rotary or "longrope" in rotary


def packer_of(model: Any) -> "Packer | None":
    packer: Packer | None = vars(model).get(_PACKER)
    return packer


def next_token_loss_of(model: Any) -> NextTokenLoss | None:
    loss: NextTokenLoss | None = vars(model).get(_LOSS)
    return loss
