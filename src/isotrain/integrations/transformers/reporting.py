"""Passes Trainer's logs and checkpoints to the worker's `report`."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from isotrain.integrations.transformers.checkpoints import checkpoint_folder
from isotrain.user_loop.current import current_worker
from isotrain.workers import group


class Reporter(TrainerCallback):
    """One report for each step that logs, evaluates or saves, and a final summary.

    All workers must report together, so only events that Trainer raises on every worker report.
    """

    def __init__(self) -> None:
        self._unreported: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}
        self._due = self._training = self._stepped = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._training, self._stepped = True, False

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._stepped = True
        if self._due:
            self._report(state, self._unreported)

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:  # type: ignore[override]
        self._unreported |= logs
        self._latest |= logs
        self._due |= "learning_rate" in logs

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._due = True
        if not self._training:
            self._report(state, self._latest)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        folder = checkpoint_folder(args.output_dir, state.global_step)
        group.gather(None)  # Workers that share the folder must all have finished writing.
        self._report(state, self._unreported, folder if folder.is_dir() else None)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._training = False
        if self._stepped:  # Otherwise Trainer's summary has a loss of 0.
            self._report(state, self._latest)

    def _report(
        self, state: TrainerState, metrics: dict[str, Any], checkpoint: Path | None = None
    ) -> None:
        place = {"epoch": state.epoch, "step": state.global_step}
        current_worker().report(metrics | place, checkpoint)
        self._unreported, self._due = {}, False
