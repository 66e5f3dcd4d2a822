"""SIGINT and SIGTERM in the driver."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from isotrain.errors import StoppedError


@contextmanager
def stopping_on_signals(advice: str, wind_up: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """A signal ends the block with StoppedError, unless `wind_up` says that it will end itself."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(_number: int, _frame: object) -> None:
        if not wind_up():
            # No library swallows this one in an `except Exception`.
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError(f"Stopped. {advice}".strip()) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
