"""Listeners for a run's events: progress on stderr, and the trackers of --report-to."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pkgutil import resolve_name

from isotrain.config.registry import TRACKERS
from isotrain.events import Event, Listener, RunOpened
from isotrain.progress.lines import Lines


def is_main_process() -> bool:
    """Whether this process should print. Under torchrun, only rank 0 does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextmanager
def watching(*, quiet: bool, bar: bool = True) -> Iterator[Listener]:
    if quiet or not is_main_process():
        yield lambda event: None
    elif bar and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from isotrain.progress.bar import Bar  # Only a terminal needs rich, which is slow to load.

        display = Bar()
        with display.progress:
            yield display.show
    else:
        yield Lines().show


@contextmanager
def tracking(name: str | None, emit: Listener) -> Iterator[Listener]:
    """Wrap `emit` to also feed a tracker, which is a class with `track(event)` and `close()`.

    The tracker gets nothing before `RunOpened`, so only the process that holds the run's lock
    tracks. After a resume, it gets the steps since the last checkpoint a second time.
    """
    if name is None:
        yield emit
        return
    with closing(resolve_name(f"{__package__}.{TRACKERS[name]}")()) as tracker:
        opened = False

        def emit_and_track(event: Event) -> None:
            nonlocal opened
            if opened := opened or isinstance(event, RunOpened):
                tracker.track(event)
            emit(event)

        yield emit_and_track
