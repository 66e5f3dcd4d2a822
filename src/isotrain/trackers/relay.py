"""The driver's end of a tracker's process. Only `close` ever waits for it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue

from isotrain.errors import IsotrainError
from isotrain.events import Listener, Notice
from isotrain.trackers.base import Ending, Row, TrackedRun

PATIENCE_SECONDS = 60.0
"""At the end of a run, a tracker that gets nothing done for this long is given up."""
_ROWS_AT_ONCE = 1000
_LONGEST_REASON = 300
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from isotrain.trackers.process import main; main()"
)


class Relay:
    def __init__(self, name: str, run: TrackedRun, emit: Listener) -> None:
        self.name, self._run, self._emit = name, run, emit
        self._queue: SimpleQueue[Iterable[Row] | Ending] = SimpleQueue()
        self._location: str | None = None
        self._complained = self._closed = self._has_gap = False
        self._heard_at = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is the driver's to handle.
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._feed, daemon=True).start()

    def send(self, message: Iterable[Row] | Ending) -> None:
        """Rows are read in another thread. Those that were sent before are skipped."""
        self._queue.put(message)

    def close(self, since: float) -> None:
        """Wait for the tracker to store the ending, which was sent at `since`."""
        while self._listener.is_alive():
            left = max(self._heard_at, since) + PATIENCE_SECONDS - time.monotonic()
            if left <= 0:
                self._complain(f"it did not answer for {PATIENCE_SECONDS:g} s")
                return
            self._listener.join(min(left, 1))

    def kill(self) -> None:
        self._complained = True
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._listener.join()

    def _feed(self) -> None:
        pipe, last = self._process.stdin, (0, False)
        assert pipe is not None

        def write(message: object) -> None:
            pipe.write(pickle.dumps(message))
            pipe.flush()

        # The listener reports a process that has died.
        with suppress(BrokenPipeError), pipe:
            write((self.name, self._run))
            while not isinstance(message := self._queue.get(), Ending):
                # A restart takes steps again, and they give what they gave before.
                rows = (row for row in message if row.position > last)
                try:
                    while not self._has_gap and (some := list(islice(rows, _ROWS_AT_ONCE))):
                        write(some)
                        last = some[-1].position
                except IsotrainError as error:
                    # After any later step, the earlier ones could never be added.
                    self._has_gap = True
                    self._complain(str(error))
            write(message)
            self._listener.join()  # The process takes a closed pipe for the driver's death.

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as answers:
            for kind, text in map(json.loads, answers):
                self._heard_at = time.monotonic()
                if kind == "opened" and self._location is None:
                    self._location = text
                    self._emit(Notice(f"--report-to {self.name}: the metrics go to {text}."))
                elif kind == "failed":
                    self._complain(text)
                elif kind == "closed":
                    self._closed = True
        if not self._closed:
            self._complain(f"its process ended with status {self._process.wait()}")
        elif self._complained and not self._has_gap:
            self._emit(Notice(f"--report-to {self.name} has caught up."))

    def _complain(self, reason: str) -> None:
        if not self._complained:
            self._complained = True
            reason = " ".join(reason.split())[:_LONGEST_REASON].rstrip(".")
            self._emit(
                Notice(
                    f"--report-to {self.name} failed, which doesn't affect the run: {reason}. "
                    "If it lacks steps at the end, run the same command again to send them."
                )
            )
