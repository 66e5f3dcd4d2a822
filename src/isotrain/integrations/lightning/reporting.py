"""Passes Lightning's metrics and checkpoints to the worker's `report`."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerFn

from isotrain.system.overrides import replaced
from isotrain.system.scratch import scratch_folder
from isotrain.user_loop.current import current_worker

CHECKPOINT = "checkpoint.ckpt"


class Reporter(Checkpoint):
    """Subclasses `Checkpoint`, so that it runs after the module has logged at an epoch's end."""

    def __init__(self) -> None:
        self._latest: dict[str, Any] = {}

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._latest |= {"epoch": trainer.current_epoch, "step": trainer.global_step}
        if trainer.checkpoint_callbacks == [self]:  # enable_checkpointing=False
            self._report(trainer)
            return
        with ExitStack() as cleanup:
            # Lightning has every worker write to rank 0's path, each on its own machine.
            made = cleanup.enter_context(scratch_folder()) if trainer.is_global_zero else None
            folder = Path(trainer.strategy.broadcast(str(made)))
            if trainer.global_step % trainer.num_training_batches:
                # Lightning counts an epoch that was cut short as done, and would resume too late.
                progress: Any = trainer.fit_loop.epoch_progress
                for tracker in (progress.total, progress.current):
                    cleanup.enter_context(replaced(tracker, "processed", tracker.processed - 1))
            trainer.save_checkpoint(folder / CHECKPOINT, weights_only=False)
            self._report(trainer, folder if folder.is_dir() else None)
            trainer.strategy.barrier()
            if trainer.local_rank == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            self._report(trainer)

    def on_test_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._report(trainer)

    def _report(self, trainer: L.Trainer, checkpoint: Path | None = None) -> None:
        place = {name: self._latest[name] for name in ("epoch", "step") if name in self._latest}
        self._latest |= trainer.callback_metrics | place
        current_worker().report(self._latest, checkpoint)
