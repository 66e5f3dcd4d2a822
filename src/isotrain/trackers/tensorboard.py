"""--report-to tensorboard: copy the run's metrics to event files in RUN/tensorboard."""

import math
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch.utils.tensorboard.writer import SummaryWriter

from isotrain.errors import IsotrainError
from isotrain.events import Evaluated, Event, StepFinished, TrainingStarted
from isotrain.runs.metrics import read_metrics
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder

_FOLDER = "tensorboard"


class TensorBoard:
    def __init__(self, run: Folder) -> None:
        self._run, self._cleanup = run, ExitStack()
        self._local = (run.local_path or self._cleanup.enter_context(scratch_folder())) / _FOLDER
        self._writer: Any = None
        self._rewrite(math.inf)  # A finished run sends no events.

    def track(self, event: Event) -> None:
        match event:
            case TrainingStarted(completed_steps):
                self._rewrite(completed_steps)
            case StepFinished(record):
                self._write(record)
            case Evaluated(step, metrics):
                self._write({"step": step} | {f"eval_{name}": v for name, v in metrics.items()})

    def close(self) -> None:
        """Close the event files, and upload them if the run folder is a URL."""
        # A failed upload must not hide the error that ended the run.
        with self._cleanup, suppress(IsotrainError):
            self._writer.close()
            if self._run.local_path is None:
                self._run.remove(_FOLDER)
                (self._run / _FOLDER).upload(self._local)

    def _rewrite(self, last_step: float) -> None:
        """Rewrite the event files up to `last_step`, so that repeated steps don't appear twice."""
        if self._writer is not None:
            self._writer.close()
        shutil.rmtree(self._local, ignore_errors=True)
        self._writer = SummaryWriter(self._local, flush_secs=10)
        for record in read_metrics(self._run):
            if record["step"] <= last_step:
                self._write(record)

    def _write(self, record: Mapping[str, Any]) -> None:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                tag = name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"
                self._writer.add_scalar(tag, value, record["step"])
        for source, tokens in record.get("tokens_by_source", {}).items():
            self._writer.add_scalar(f"tokens_by_source/{source}", tokens, record["step"])
