"""Fit Lightning's Trainer to the audit's workers and its short epochs."""

from functools import partial
from types import ModuleType
from typing import Any

from isotrain.checks.audit.hooks.patching import Call, when_imported, wrap
from isotrain.checks.audit.hooks.state import WorkerState


def adapt_lightning(state: WorkerState) -> None:
    for name in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(name, partial(_adapt, state))


def _adapt(state: WorkerState, lightning: ModuleType) -> None:
    base: Any = lightning.Callback

    class ValidateWhenCut(base):  # type: ignore[misc]
        """Lightning validates at a fixed batch index, which a shortened epoch never reaches."""

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            self._interval = getattr(self, "_interval", trainer.val_check_batch)
            epochs = state.trace.epochs
            cut = bool(epochs) and state.should_cut(epochs[-1])
            trainer.val_check_batch = 1 if cut else self._interval

    def make(original: Call, trainer: Any, **options: Any) -> None:
        strategy = options.get("strategy", "auto")
        if isinstance(strategy, str):  # ddp_spawn and ddp_fork would start workers again.
            options["strategy"] = strategy.replace("_spawn", "").replace("_fork", "")
        if getattr(strategy, "cluster_environment", None) is None:
            options |= {"devices": state.spec.workers, "num_nodes": 1}
        original(trainer, **options)
        trainer.callbacks.append(ValidateWhenCut())

    wrap(lightning.Trainer, "__init__", make)
