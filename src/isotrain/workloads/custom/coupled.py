"""Call a user's `coupled_loss`, and check what goes into it and what comes out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import InputError
from isotrain.strategies.lockstep import leaves_by_first_use
from isotrain.strategies.objective import CoupledLoss, Coupling


def coupling_of(function: Callable[..., Any]) -> Coupling:
    return Coupling(
        partial(_checked, function), "coupled_loss", evaluated=True, checks_repeats=True
    )


def row_tensors(terms: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {name: v for name, v in terms.items() if isinstance(v, Tensor) and v.ndim}
    if not found:
        raise InputError(
            "coupled_loss has nothing to work on. Have loss return tensors with an entry for each "
            'row, as in {"queries": queries, "passages": passages}.'
        )
    return found


def only_coupled(terms: Mapping[str, Any]) -> tuple[Tensor, int, Mapping[str, Any]]:
    """A loss that returns only its terms has a sum of 0, and counts its rows."""
    first = next(iter(row_tensors(terms).values()))
    return torch.zeros((), device=first.device), len(first), terms


def _checked(function: Callable[..., Any], rows: Mapping[str, Tensor]) -> CoupledLoss:
    mean = function(dict(rows))
    if not isinstance(mean, Tensor) or mean.numel() != 1:
        raise InputError(
            f"coupled_loss must return the step's mean loss as a tensor of one number, but it "
            f"returned {mean!r:.80}."
        )
    if torch.is_grad_enabled():
        leaves = set(leaves_by_first_use(mean := mean.clone()))
        if not leaves:
            raise InputError(
                "coupled_loss returned a number that has no gradient. Compute it from the tensors "
                "that it is given, without detach(), item() or no_grad()."
            )
        if leaves - set(rows.values()):
            raise InputError(
                "coupled_loss uses a weight that it was not given, which would not be trained. "
                'Have loss return it for each row, as in {"scale": model.scale.expand(len(rows))}.'
            )
    return CoupledLoss(mean.float().reshape(()))
