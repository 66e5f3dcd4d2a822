"""Ways to share a model between workers, behind one interface."""

from pkgutil import resolve_name

from isotrain.config.registry import EXACT_STRATEGIES, STRATEGIES
from isotrain.strategies.base import Strategy


def strategy_class(name: str, *, exact: bool = False) -> type[Strategy]:
    """The strategy called `name`. Raises InputError if it needs a library that is missing."""
    location = (EXACT_STRATEGIES if exact else STRATEGIES)[name]
    strategy: type[Strategy] = resolve_name(f"{__name__}.{location}")
    strategy.check_installed()
    return strategy
