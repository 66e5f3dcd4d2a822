"""A `transformers.Trainer` that trains the same model on any number of workers."""

from isotrain.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
