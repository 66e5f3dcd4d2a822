"""Find the random generators that a user's dataset keeps, to read rows without moving them."""

import gc
import random
import types
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 256  # A longer container holds data, not transforms.


@contextmanager
def own_generators_restored(owner: object) -> Iterator[None]:
    with ExitStack() as undo:
        for value in _reachable(owner):
            kind = type(value)  # isinstance would run the code of lazy proxies.
            if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
                undo.callback(value.setstate, value.getstate())
            elif issubclass(kind, np.random.RandomState | torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif issubclass(kind, np.random.Generator):
                undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        yield


def _reachable(root: object) -> list[Any]:
    """The objects nearest to `root`, through attributes, closures and the globals in its code."""
    found: dict[int, Any] = {}
    queue = deque([root])
    while queue and len(found) < _MAX_OBJECTS:
        if id(value := queue.popleft()) not in found:
            found[id(value)] = value
            queue.extend(_referents(value))
    return list(found.values())


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        named = map(value.__globals__.get, value.__code__.co_names)
        return [value.__closure__, value.__defaults__, *named]
    if issubclass(kind, types.ModuleType) or (
        kind in (list, tuple, dict, set) and len(value) > _MAX_ITEMS
    ):
        return []
    return gc.get_referents(value)
