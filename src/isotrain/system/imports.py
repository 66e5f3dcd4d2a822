"""Import large libraries quickly."""

import gc
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MANY_MODULES = 50
_FROZEN_BY_PYTHON = 1000  # Python 3.12 freezes a few hundred objects itself.


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector for a block of imports.

    torch and transformers create a million objects and little garbage. The collector would walk
    them again and again as they grow, which takes a fifth of the time.
    """
    enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            # Frozen objects are never collected, so they stay frozen only where that was chosen.
            # Unfreezing puts them in the oldest generation, which is seldom walked.
            chosen = _is_freezing()
            gc.freeze()
            if not chosen:
                gc.unfreeze()
        if enabled:
            gc.enable()


@contextmanager
def imports_frozen() -> Iterator[None]:
    """Have collections in this block skip what `importing` creates, and what exists already.

    This does nothing once the program uses torch, since it may be about to drop a large model.
    """
    if "torch" in sys.modules or _is_freezing():
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def import_all(modules: Iterable[str]) -> None:
    with importing():
        for name in modules:
            importlib.import_module(name)


def _is_freezing() -> bool:
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON
