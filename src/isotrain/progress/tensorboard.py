"""--report-to tensorboard: what metrics.jsonl holds, as event files in RUN/tensorboard."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isotrain.errors import InputError, IsotrainError
from isotrain.events import Evaluated, Event, StepFinished, TrainingStarted
from isotrain.runs.metrics import read_metrics
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder

_FOLDER = "tensorboard"


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--report-to tensorboard needs it installed. Run: pip install tensorboard")


class Mirror:
    def __init__(self, run: Folder, local: Path) -> None:
        self._run, self._local = run, local
        self._writer: Any = None

    def show(self, event: Event) -> None:
        match event:
            case TrainingStarted():
                self.start_over(event.completed_steps)
            case StepFinished(record):
                self._write(record)
            case Evaluated(step, metrics):
                self._write({"step": step} | {f"eval_{name}": v for name, v in metrics.items()})

    def start_over(self, last_step: int) -> None:
        """Event files can't be cut back, so steps that are done again would appear twice."""
        from torch.utils.tensorboard.writer import SummaryWriter

        self.close()
        shutil.rmtree(self._local, ignore_errors=True)
        self._writer = SummaryWriter(self._local, flush_secs=10)
        for record in read_metrics(self._run):
            if record["step"] <= last_step:
                self._write(record)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, record: Mapping[str, Any]) -> None:
        for name, value in record.items():
            if name != "step" and value is not None:
                tag = name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"
                self._writer.add_scalar(tag, value, record["step"])


@contextmanager
def mirrored(run: Folder) -> Iterator[Mirror]:
    """For a run behind a URL, the files are uploaded at the end."""
    with scratch_folder() as scratch:
        local = (run.local_path or scratch) / _FOLDER
        mirror = Mirror(run, local)
        try:
            yield mirror
        finally:
            mirror.close()
            if run.local_path is None and local.exists():
                with suppress(IsotrainError):  # Not worth hiding another error for.
                    run.remove(_FOLDER)
                    (run / _FOLDER).upload(local)
