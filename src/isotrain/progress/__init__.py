"""Progress on stderr: a bar on a terminal, and a few plain lines anywhere else."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from isotrain.credentials import redacted_tracebacks
from isotrain.events import Listener
from isotrain.progress.lines import Lines


def is_main_process() -> bool:
    """Whether this process should print. Under torchrun, only rank 0 does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextmanager
def watching(*, quiet: bool, bar: bool = True) -> Iterator[Listener]:
    with redacted_tracebacks():
        if quiet or not is_main_process():
            yield lambda event: None
        elif bar and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from isotrain.progress.bar import Bar  # Rich is slow to load.

            display = Bar()
            with display.progress:
                yield display.show
        else:
            yield Lines().show
