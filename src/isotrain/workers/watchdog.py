"""Under torchrun no driver stands outside the workers, so they watch each other for stalls."""

import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from isotrain.workers.heartbeat import heartbeat_seconds, repeating, take_heartbeat
from isotrain.workers.stalls import StalledError, StallMonitor


class Board(Protocol):
    """Where workers post their heartbeats. These are methods of torch's stores."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def check(self, keys: list[str], /) -> bool: ...

    def multi_get(self, keys: list[str], /) -> list[bytes]: ...


class FolderBoard:
    """For one node. torch's FileStore keeps every value, and a frozen worker may hold its lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def set(self, key: str, value: bytes, /) -> None:
        partial = self._folder / f".{key}"
        partial.write_bytes(value)
        partial.replace(self._folder / key)

    def check(self, keys: list[str], /) -> bool:
        return all((self._folder / key).exists() for key in keys)

    def multi_get(self, keys: list[str], /) -> list[bytes]:
        return [(self._folder / key).read_bytes() for key in keys]


@contextmanager
def watching_peers(
    board: Board, name: str, rank: int, size: int, timeout: float | None
) -> Iterator[None]:
    """Rank 0 watches all workers, and they watch it. After a stall, this process exits.

    `name` must be the same on all workers, and new on this board.
    """
    watched: Sequence[int] = range(size) if rank == 0 else [0]
    monitor, lock = StallMonitor(watched, timeout, sees_all=rank == 0), threading.Lock()
    working, unseen = threading.current_thread(), set(watched)
    leaving = threading.Event()

    def exchange() -> None:
        own = None if leaving.is_set() else take_heartbeat(working)
        with suppress(RuntimeError, OSError):  # With the board out of reach, the peers go silent.
            try:
                board.set(f"{name}-{rank}", pickle.dumps(own))
            except OSError:  # A full disk silences all of a node's workers, though none is stuck.
                with lock:
                    monitor.start_over()
            unseen.difference_update([each for each in unseen if board.check([f"{name}-{each}"])])
            ranks = [each for each in watched if each != rank and each not in unseen]
            posts = board.multi_get([f"{name}-{each}" for each in ranks]) if ranks else []
            with lock:
                for each, post in zip(ranks, posts, strict=True):
                    if (heartbeat := pickle.loads(post)) is None:
                        monitor.forget(each)
                    monitor.hear(each, heartbeat)

    def check() -> None:
        with lock:
            monitor.hear(rank, take_heartbeat(working))  # Even while `exchange` is stuck.
            stall = monitor.check()
        if stall:
            # The job's thread can't be woken from a collective, and torchrun restarts on an exit.
            error = StalledError(f"{stall}\nWorker {rank} exits, so that torchrun can restart.")
            print(f"Error: {error}", file=sys.stderr, flush=True)
            os._exit(error.exit_status)

    seconds = heartbeat_seconds(timeout)
    try:
        with repeating(exchange, seconds, "heartbeat"), repeating(check, seconds, "watchdog"):
            yield
    finally:
        leaving.set()
        try:
            with repeating(exchange, seconds, "heartbeat"):  # Once, not waiting on a broken link.
                pass
        except RuntimeError:  # From Python 3.12, an exit handler can't start a thread.
            exchange()
