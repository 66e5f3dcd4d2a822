"""Send what libraries log and warn to a file, and keep their progress bars off the terminal."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from logging.handlers import MemoryHandler
from pathlib import Path

from isotrain.credentials import redact
from isotrain.system.overrides import replaced

# Each of these adds a handler of its own that writes to the terminal.
_LOUD_LIBRARIES = ("transformers", "huggingface_hub", "datasets", "matplotlib", "py.warnings")


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class LibraryLogs(MemoryHandler):
    """Buffers log messages until `write_to` names the folder for driver.log."""

    def write_to(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(folder / "driver.log", encoding="utf-8")
        file.setFormatter(RedactingFormatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()

    def close(self) -> None:
        target = self.target
        super().close()
        if target is not None:
            target.close()


@contextmanager
def captured() -> Iterator[LibraryLogs]:
    """Capture logs and warnings during the block, and restore the user's settings after it."""
    from transformers.utils import logging as transformers_logging

    hub_bars = import_module("huggingface_hub.utils.tqdm")  # As an attribute, a class hides it.
    logs = LibraryLogs(capacity=1)
    with ExitStack() as restore:
        restore.callback(logs.close)
        for name in (*_LOUD_LIBRARIES, "isotrain"):
            logger = logging.getLogger(name)
            restore.callback(_restore_handlers, logger, logger.handlers, logs)
            restore.enter_context(replaced(logger, "propagate", False))
            logger.handlers = [logs]
        # Python prints a message that has no handler through `lastResort`.
        restore.enter_context(replaced(logging, "lastResort", logs))
        restore.enter_context(warnings.catch_warnings())
        warnings.showwarning = _log_warning  # type: ignore[assignment]
        if (
            transformers_logging.is_progress_bar_enabled()
            and not hub_bars.are_progress_bars_disabled()
        ):
            # Switching the bars off or on would erase the user's settings for named groups of bars.
            restore.enter_context(replaced(hub_bars, "progress_bar_states", {}))
            transformers_logging.disable_progress_bar()
            restore.callback(transformers_logging.enable_progress_bar)
        yield logs


def _restore_handlers(logger: logging.Logger, before: list[logging.Handler], ours: object) -> None:
    """A library that was first imported during the block keeps the handler that it added."""
    logger.handlers = before + [handler for handler in logger.handlers if handler is not ours]


def _log_warning(message: object, category: type, file: str, line: int, *_: object) -> None:
    logging.getLogger("py.warnings").warning(
        "%s:%s: %s: %s", file, line, category.__name__, message
    )
