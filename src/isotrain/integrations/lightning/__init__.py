"""Strategies that make `lightning.Trainer` train the same model on any number of workers.

trainer = L.Trainer(strategy=strategy("fsdp", global_batch_size=32), max_epochs=3)
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from isotrain.errors import InputError, did_you_mean
from isotrain.integrations.targets import CountTargets

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

__all__ = ["strategy"]

_NAMES = "ddp", "fsdp", "zero1", "zero2", "zero3"


def strategy(
    name: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] = "ddp",
    *,
    global_batch_size: int,
    seed: int | None = None,
    count_targets: CountTargets | None = None,
) -> "Strategy":
    """Make a strategy for one Trainer. Call this on the worker.

    Each optimiser step uses `global_batch_size` rows, in micro-batches of the DataLoader's batch
    size. `seed` defaults to the one given to `lightning.seed_everything`, or else 0.
    """
    if name not in _NAMES:
        raise InputError(
            f"There is no strategy called {name!r}.{did_you_mean(str(name), _NAMES)} "
            f"Choose from {', '.join(_NAMES)}."
        )
    extras = ["lightning", "deepspeed"] if name.startswith("zero") else ["lightning"]
    if missing := [extra for extra in extras if find_spec(extra) is None]:
        raise InputError(
            f"This strategy needs {' and '.join(missing)}. Run "
            f'`pip install ".[{",".join(missing)}]"` in isotrain\'s folder.'
        )
    from isotrain.integrations.lightning.stepping import StepOptions
    from isotrain.integrations.lightning.strategies import Fsdp, Replicated, Zero

    options = StepOptions(global_batch_size, seed, count_targets)
    if name.startswith("zero"):
        return Zero(options, stage=int(name[-1]))
    return Replicated(options) if name == "ddp" else Fsdp(options)
