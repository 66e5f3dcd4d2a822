"""The process in which one tracker lives, so that nothing it does can reach the training.

It reads pickles from standard input: the tracker's name and the run, lists of rows, and the ending.
It answers each piece of work with a line of JSON on standard output.
"""

import json
import os
import pickle
import signal
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pkgutil import resolve_name
from typing import IO

from isotrain.config.registry import TRACKERS
from isotrain.credentials import redact
from isotrain.trackers.base import Ending, Row, TrackedRun, Tracker

_ROWS_AT_ONCE = 100
_SECONDS_BETWEEN_BATCHES = 1
_LONGEST_PAUSE_SECONDS = 60
_SECONDS_AS_ORPHAN = 10


class _Inbox:
    """Keeps every row, since a tracker that is made anew gets them all again."""

    def __init__(self, source: IO[bytes]) -> None:
        self.batches: list[bytes] = []
        self.ended, self.orphaned = threading.Event(), False
        self.ending = Ending("stopped", evaluation_may_follow=True)
        threading.Thread(target=self._receive, args=(source,), daemon=True).start()

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        for batch in self.batches[start:stop]:
            if not self.orphaned:
                yield from pickle.loads(zlib.decompress(batch))

    def _receive(self, source: IO[bytes]) -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while not isinstance(message := pickle.load(source), Ending):
                self.batches.append(zlib.compress(pickle.dumps(message), 1))
            self.ending = message
            self.ended.set()
            source.read()
        # The driver is dead. A resume may start soon, and must be the only one to send rows.
        self.orphaned = True
        self.ended.set()
        time.sleep(_SECONDS_AS_ORPHAN)
        os._exit(1)


def main() -> None:
    # A scheduler signals every process of a job, and the driver still has its last steps to send.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    answers, source = os.fdopen(os.dup(1), "w", buffering=1), os.fdopen(os.dup(0), "rb")
    for descriptor in (0, 1):  # A library that asks for a login finds nobody there.
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    name, run = pickle.load(source)
    inbox, pause = _Inbox(source), _SECONDS_BETWEEN_BATCHES

    def answer(kind: str, text: str = "") -> None:
        with suppress(BrokenPipeError):
            answers.write(json.dumps([kind, redact(text)]) + "\n")

    while not inbox.orphaned:
        is_last_try = inbox.ended.is_set()
        try:
            for kind, text in _work(name, run, inbox):
                answer(kind, text)
            break
        except Exception as error:
            answer("failed", f"{type(error).__name__}: {error}")
        if is_last_try:
            break
        inbox.ended.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))


def _work(name: str, run: TrackedRun, inbox: _Inbox) -> Iterator[tuple[str, str]]:
    tracker: Tracker = resolve_name(f"isotrain.trackers.{TRACKERS[name]}")(run)
    yield "opened", tracker.location
    done, ended = 0, False
    while not ended:
        ended = inbox.ended.wait(_SECONDS_BETWEEN_BATCHES)
        rows = inbox.rows(done, done := len(inbox.batches))
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            tracker.log(some)
            yield "sent", ""
    tracker.close(inbox.ending)
    yield "closed", ""
