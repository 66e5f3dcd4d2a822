"""--report-to tensorboard: write the run's metrics to an event file in RUN/tensorboard."""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from isotrain.system.scratch import scratch_folder
from isotrain.trackers.base import Ending, Row, TrackedRun, Tracker

_FOLDER = "tensorboard"


class TensorBoard(Tracker):
    """Replaces the earlier file. It needs neither torch nor a thread that could swallow errors."""

    def __init__(self, run: TrackedRun) -> None:
        self._run, self._cleanup = run.folder, ExitStack()
        self.location = str(run.folder / _FOLDER)
        parent = run.folder.local_path or self._cleanup.enter_context(scratch_folder())
        self._local = parent / _FOLDER
        shutil.rmtree(self._local, ignore_errors=True)
        self._local.mkdir(exist_ok=True)
        file = self._local / f"events.out.tfevents.{time.time():.6f}.isotrain"
        self._writer = RecordWriter(self._cleanup.enter_context(file.open("wb")))
        self._write(Event(file_version="brain.Event:2"))

    def log(self, rows: Sequence[Row]) -> None:
        for step, _, metrics in rows:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
            self._write(Event(step=step, summary=Summary(value=values)))
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        with self._cleanup:
            self._writer.flush()
            if self._run.local_path is None:
                self._run.remove(_FOLDER)
                (self._run / _FOLDER).upload(self._local)

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
