"""Fit Lightning's Trainer to the audit's workers and its short epochs."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from isotrain.checks.audit.observing.patching import when_imported, wrap
from isotrain.checks.audit.observing.progress import Progress


def adapt_lightning(progress: Progress) -> None:
    for name in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(name, partial(_adapt, progress))


def _adapt(progress: Progress, lightning: ModuleType) -> None:
    base: Any = lightning.Callback

    class ValidateWhenCut(base):  # type: ignore[misc]
        """Lightning validates after a batch number, which a shortened epoch never reaches."""

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            self._interval = getattr(self, "_interval", trainer.val_check_batch)
            epochs = progress.trace.epochs
            cut = bool(epochs) and progress.has_had_its_steps(epochs[-1])
            trainer.val_check_batch = 1 if cut else self._interval

    def make(original: Callable[..., None], trainer: Any, **options: Any) -> None:
        strategy = options.get("strategy", "auto")
        if isinstance(strategy, str):  # Its spawning kinds would start workers again.
            options["strategy"] = strategy.replace("_spawn", "").replace("_fork", "")
        if getattr(strategy, "cluster_environment", None) is None:
            options |= {"devices": progress.assignment.workers, "num_nodes": 1}
        original(trainer, **options)
        trainer.callbacks.append(ValidateWhenCut())

    wrap(lightning.Trainer, "__init__", make)
