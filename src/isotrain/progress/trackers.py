"""--report-to: send a run's events to an experiment tracker too."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pkgutil import resolve_name

from isotrain.config.registry import TRACKERS
from isotrain.events import Event, Listener, RunOpened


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
