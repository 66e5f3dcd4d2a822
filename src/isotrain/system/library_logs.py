"""Send what libraries log and warn to a file, and keep their progress bars off the terminal."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

# Each of these adds a handler of its own that writes to the terminal.
_LOUD_LIBRARIES = ("transformers", "huggingface_hub", "datasets", "matplotlib", "py.warnings")


class LibraryLogs:
    """Holds messages back until there is a folder to write them to."""

    def __init__(self) -> None:
        self.handler = MemoryHandler(capacity=1)

    def write_to(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(folder / "driver.log", encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        self.handler.setTarget(file)
        self.handler.flush()

    def close(self) -> None:
        target = self.handler.target
        self.handler.close()
        if target is not None:
            target.close()


@contextmanager
def captured() -> Iterator[LibraryLogs]:
    from huggingface_hub import utils as hub
    from transformers.utils import logging as transformers_logging

    logs = LibraryLogs()
    with ExitStack() as restore:
        restore.callback(logs.close)
        for name in (*_LOUD_LIBRARIES, "isotrain"):
            logger = logging.getLogger(name)
            restore.callback(setattr, logger, "handlers", logger.handlers)
            restore.callback(setattr, logger, "propagate", logger.propagate)
            logger.handlers, logger.propagate = [logs.handler], False
        # Whatever no handler takes, Python would print.
        restore.callback(setattr, logging, "lastResort", logging.lastResort)
        logging.lastResort = logs.handler
        restore.enter_context(_warnings_logged())
        hub_is_quiet = hub.are_progress_bars_disabled()  # type: ignore[attr-defined]
        if transformers_logging.is_progress_bar_enabled() and not hub_is_quiet:
            transformers_logging.disable_progress_bar()
            restore.callback(transformers_logging.enable_progress_bar)
        yield logs


@contextmanager
def _warnings_logged() -> Iterator[None]:
    def show(
        message: Warning | str, category: type[Warning], file: str, line: int, *_: object
    ) -> None:
        logging.getLogger("py.warnings").warning(
            "%s:%s: %s: %s", file, line, category.__name__, message
        )

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield
