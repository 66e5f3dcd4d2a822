"""Detect which random generators were used, and at what position in their streams."""

import random
import site
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from isotrain.checks.audit.hooks.fingerprints import fingerprint
from isotrain.checks.audit.observations import Draws

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_TWISTER_WORDS = 624
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 50


class _Position(NamedTuple):
    exact: int
    region: int | None
    """Equal for nearby positions in one stream. None if nothing was drawn since it was seeded."""


class DrawTracker:
    def __init__(self, generators: dict[str, Any]) -> None:
        self._generators = generators
        self.reset()

    def reset(self) -> None:
        self._before = {name: _position(each) for name, each in self._generators.items()}

    def read(self) -> Draws:
        """Return where the draws since the last call ended. This works even after reseeding."""
        before = self._before
        self.reset()
        return {
            name: now.region
            for name, now in self._before.items()
            if now != before[name] and now.region is not None
        }

    def read_starts(self) -> Draws:
        """Return exactly where the draws since the last call began."""
        before = self._before
        return {name: before[name].exact for name in self.read()}


def torch_generators() -> dict[str, Any]:
    generators: dict[str, Any] = {"torch": torch.default_generator}
    if torch.cuda.is_initialized():
        generators["torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def global_generators() -> dict[str, Any]:
    return {"random": random, "numpy.random": np.random, "torch": torch.default_generator}


def generators_of(**owners: Any) -> dict[str, Any]:
    """Find the global generators, those that `owners` hold, and those in the user's modules."""
    modules = {"": sys.modules["__main__"]} | _own_modules()
    found = [
        (prefix + name, value)
        for prefix, module in modules.items()
        for name, value in list(vars(module).items())
        if issubclass(type(value), _KINDS)
    ]
    for name, owner in owners.items():
        found += _held(name, owner, _SEARCH_DEPTH)
    return global_generators() | {
        name: each for name, each in found if not isinstance(each, random.SystemRandom)
    }


@contextmanager
def fixed_state(generators: dict[str, Any]) -> Iterator[None]:
    """Seed the generators with 0 during the block, and restore their states after it."""
    with ExitStack() as stack:
        for each in generators.values():
            if isinstance(each, np.random.Generator):
                bits = each.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(0).state
            elif isinstance(each, torch.Generator):
                stack.callback(each.set_state, each.get_state())
                each.manual_seed(0)
            elif hasattr(each, "getstate"):
                stack.callback(each.setstate, each.getstate())
                each.seed(0)
            else:
                stack.callback(each.set_state, each.get_state(legacy=False))
                each.seed(0)
        yield


def _own_modules() -> dict[str, ModuleType]:
    """Return the user's own modules, as opposed to installed ones, keyed by name plus a dot."""
    installed = (sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and not name.startswith("__")
    }
    own = [name for name, file in files.items() if file and not file.startswith(installed)]
    return {f"{name}.": sys.modules[name] for name in own}


def _held(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _KINDS):
        yield name, value
    elif depth and isinstance(value, list | tuple):
        for index, inner in enumerate(value[:_SEARCH_WIDTH]):
            yield from _held(f"{name}[{index}]", inner, depth - 1)
    elif depth and not isinstance(value, type | type(sys)):
        with suppress(TypeError):
            for attribute, inner in list(vars(value).items())[:_SEARCH_WIDTH]:
                yield from _held(f"{name}.{attribute}", inner, depth - 1)


def _position(generator: Any) -> _Position:
    if isinstance(generator, torch.Generator):
        state = generator.get_state().numpy().tobytes()
        if generator.device.type != "cpu":
            drawn = generator.get_offset() > 0
            return _Position(fingerprint(state), fingerprint(state) if drawn else None)
        # The state holds the seed, two counters, the next word's index, and the twister's words.
        drawn, words = any(state[16:24]), state[24 : 24 + 8 * _TWISTER_WORDS]
        return _Position(fingerprint(state), fingerprint(words) if drawn else None)
    if isinstance(generator, np.random.Generator):
        exact = fingerprint(generator.bit_generator.state)
        return _Position(exact, exact)
    if hasattr(generator, "getstate"):
        *block, index = generator.getstate()[1]
        region = hash(tuple(block))
    else:
        inner = generator.get_state(legacy=False)["state"]
        index = inner.get("pos", 0)
        region = fingerprint(inner.get("key", inner))
    return _Position(region + index, None if index == _TWISTER_WORDS else region)
