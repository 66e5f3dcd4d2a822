"""The bounds that `compare` uses."""

from isotrain.engine.bounds import BOUNDS, Bounds

__all__ = ["BOUNDS", "Bounds"]
