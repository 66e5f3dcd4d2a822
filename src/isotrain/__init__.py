"""Train Hugging Face models on any number of workers and get the same model."""

from importlib import import_module
from typing import TYPE_CHECKING

from isotrain.errors import InputError, IsotrainError, RunError, StoppedError

if TYPE_CHECKING:
    from isotrain.api import (
        connect_ray,
        current_worker,
        dry_run,
        evaluate,
        export,
        launch,
        plan,
        predict,
        prepare,
        replay,
        sweep,
        train,
    )
    from isotrain.results import (
        LaunchResult,
        PlanResult,
        PrepareResult,
        ReplayResult,
        SweepResult,
        TrainResult,
    )

__all__ = [
    "InputError",
    "IsotrainError",
    "LaunchResult",
    "PlanResult",
    "PrepareResult",
    "ReplayResult",
    "RunError",
    "StoppedError",
    "SweepResult",
    "TrainResult",
    "connect_ray",
    "current_worker",
    "dry_run",
    "evaluate",
    "export",
    "launch",
    "plan",
    "predict",
    "prepare",
    "replay",
    "sweep",
    "train",
]


def __getattr__(name: str) -> object:
    # On first use, so that `isotrain --help` imports next to nothing.
    if name in __all__:
        return getattr(import_module("isotrain.api"), name)
    raise AttributeError(f"module 'isotrain' has no attribute {name!r}")
