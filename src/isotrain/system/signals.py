"""Handle SIGINT and SIGTERM in the driver, the process that starts the workers."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from isotrain.errors import StoppedError


@contextmanager
def stopping_on_signals(advice: str, defer: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Raise StoppedError on a signal, unless `defer()` returns True: the block will stop itself.

    After the first signal, SIGTERM is ignored. Schedulers send it to every process and launchers
    pass it on, so a second one would only cut short the save or the clean-up.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    signalled = False

    def handle(number: int, _frame: object) -> None:
        nonlocal signalled
        repeated, signalled = signalled, True
        if not (repeated and number == signal.SIGTERM) and not defer():
            raise KeyboardInterrupt  # A library's `except Exception` can't swallow this.

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError(f"Stopped. {advice}".strip()) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
