"""A lock that keeps two runs out of one folder, and that a dead run doesn't keep holding."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from isotrain.errors import InputError, RunError
from isotrain.events import Activity, Listener
from isotrain.runs.storage import Folder

LOCK = ".lock"
LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 10

logger = logging.getLogger(__name__)


def hold(
    folder: Folder, emit: Listener, on_lost: Callable[[], None]
) -> AbstractContextManager[None]:
    """`on_lost` is called from another thread if a different run takes the folder over."""
    if folder.local_path is not None:
        return _file_lock(folder.local_path)
    return _Lease(folder, on_lost).held(emit)


def _in_use(folder: object, holder: str = "") -> InputError:
    return InputError(
        f"Another run{holder} is using {folder}. Wait for it, stop it, or choose another "
        "--output-dir."
    )


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    """The kernel releases this lock when its holder dies."""
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        reason = f"Can't write to {folder}: {error.strerror}. Choose another --output-dir."
        raise InputError(reason) from None
    try:
        yield
    finally:
        lock.release()


class _Lease:
    """A lock for object stores: a file that its holder keeps rewriting.

    It has expired if it doesn't change for LEASE_SECONDS. A new run watches it for changes instead
    of reading a timestamp, so the machines' clocks need not agree.
    """

    def __init__(self, folder: Folder, on_lost: Callable[[], None]) -> None:
        self._folder = folder
        self._on_lost = on_lost
        self._token = uuid.uuid4().hex
        self._interval = LEASE_SECONDS / _RENEWALS_PER_LEASE
        self._released = threading.Event()

    @contextmanager
    def held(self, emit: Listener) -> Iterator[None]:
        self._wait_for_expiry(emit)
        try:
            self._write(0)
        except RunError as error:
            raise InputError(f"{error} Check --output-dir and your access to it.") from None
        # If two runs found the folder free at the same time, the one that wrote last gets it.
        time.sleep(self._interval / 3)
        if not self._is_mine():
            raise _in_use(self._folder)
        renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            self._released.set()
            renewer.join()
            with suppress(Exception):  # If the store is out of reach, the lease expires instead.
                if self._is_mine():
                    self._folder.remove(LOCK)

    def _wait_for_expiry(self, emit: Listener) -> None:
        first = self._read()
        if first is None:
            return
        emit(Activity(f"Waiting up to {LEASE_SECONDS:.0f} s for an earlier run's lock to expire"))
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(self._interval / 3)
            if (now := self._read()) is None:
                return
            if now != first:
                raise _in_use(self._folder, f" ({json.loads(now)['holder']})")

    def _renew(self) -> None:
        renewal = 0
        while not self._released.wait(self._interval):
            renewal += 1
            try:
                if self._read() is not None and not self._is_mine():
                    self._on_lost()
                    return
                self._write(renewal)
            except Exception:
                logger.warning("Could not renew the lock on %s", self._folder, exc_info=True)

    def _is_mine(self) -> bool:
        return self._token.encode() in (self._read() or b"")

    def _read(self) -> bytes | None:
        try:
            return self._folder.read(LOCK)
        except FileNotFoundError:
            return None

    def _write(self, renewal: int) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._folder.write_json(LOCK, {"holder": holder, "token": self._token, "renewal": renewal})
