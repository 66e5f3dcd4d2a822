"""--report-to tensorboard: write the run's metrics to an event file in RUN/tensorboard."""

import shutil
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from isotrain.trackers.base import Ending, Row, TrackedRun, Tracker

_FOLDER = "tensorboard"


class TensorBoard(Tracker):
    """Replaces the earlier file. It needs neither torch nor a thread that could swallow errors."""

    def __init__(self, run: TrackedRun) -> None:
        self.location, local = str(run.folder / _FOLDER), run.files / _FOLDER
        shutil.rmtree(local, ignore_errors=True)
        local.mkdir(exist_ok=True)
        file = local / f"events.out.tfevents.{time.time():.6f}.isotrain"
        self._writer = RecordWriter(file.open("wb"))
        self._write(Event(file_version="brain.Event:2"))

    def log(self, rows: Sequence[Row]) -> None:
        for step, _, metrics in rows:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
            self._write(Event(step=step, summary=Summary(value=values)))
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
