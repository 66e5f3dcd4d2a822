"""Progress on stderr: a bar on a terminal, and a few plain lines anywhere else."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from isotrain.events import Listener


def is_leading() -> bool:
    """False in all but one of the processes that torchrun starts."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextmanager
def watching(*, quiet: bool, bar: bool = True) -> Iterator[Listener]:
    if quiet or not is_leading():
        yield lambda event: None
    elif bar and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from isotrain.progress.bar import Bar

        with Bar() as live:
            yield live.show
    else:
        from isotrain.progress.lines import Lines

        yield Lines().show
