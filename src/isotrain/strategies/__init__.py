"""Ways to share a model between workers, behind one interface."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isotrain.strategies.base import Strategy

STRATEGIES = {
    "ddp": "isotrain.strategies.ddp:Replicated",
    "fsdp": "isotrain.strategies.fsdp:FullySharded",
    "zero1": "isotrain.strategies.zero:Zero1",
    "zero2": "isotrain.strategies.zero:Zero2",
    "zero3": "isotrain.strategies.zero:Zero3",
}
_EXACT = "isotrain.strategies.exact:Exact"


def strategy_class(name: str, *, exact: bool = False) -> type[Strategy]:
    """The strategy called `name`. Raises InputError if it needs a library that is missing."""
    strategy: type[Strategy] = resolve_name(_EXACT if exact else STRATEGIES[name])
    strategy.check_installed()
    return strategy
