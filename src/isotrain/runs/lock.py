"""A lock that keeps two runs out of one folder, and that a dead run doesn't keep holding."""

import fcntl
import itertools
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
from typing import NamedTuple

import filelock

from isotrain.errors import InputError, RunError
from isotrain.events import Activity, Listener
from isotrain.runs.storage import Folder

LOCK = ".lock"
LEASE_SECONDS = 30.0
RENEWALS_PER_LEASE = 10

logger = logging.getLogger(__name__)


class LockLostError(RunError):
    """Another run has taken the folder over, or its lock was removed."""


def hold(
    folder: Folder, emit: Listener, on_lost: Callable[[], None]
) -> AbstractContextManager[str]:
    """Lock `folder`, and give a random token that stands for this holder.

    `on_lost` is called from another thread if a different run takes the folder over.
    """
    if folder.local_path is not None:
        return _file_lock(folder.local_path)
    return _Lease(folder, on_lost).held(emit)


def require_held(folder: Folder, token: str, noted_in: str | None = None) -> None:
    """Raise LockLostError unless the holder of `token` still has the folder.

    A lock on a disk can't be taken from a live driver, but workers may outlive theirs. They give
    the file in which each driver notes its token.
    """
    name = noted_in if folder.local_path is not None else LOCK
    with suppress(FileNotFoundError):
        if name is None or token.encode() in folder.read(name):
            return
    raise LockLostError(
        f"This run no longer holds the lock on {folder}, so it has stopped without saving. If no "
        "other run has taken the folder over, run the same command again."
    )


def is_locked(folder: Path) -> bool | None:
    """Whether this machine's kernel knows of a holder. None if the disk can't say.

    The test is a shared lock, held for an instant. A run that meets it waits: see `_acquire`.
    """
    try:
        descriptor = os.open(folder / LOCK, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked just now would keep it.
    except OSError as error:
        return True if isinstance(error, BlockingIOError | PermissionError) else None
    finally:
        os.close(descriptor)
    return False


def _in_use(folder: object, holder: str = "") -> InputError:
    return InputError(
        f"Another run{holder} is using {folder}. Wait for it, stop it, or choose another "
        "--output-dir."
    )


@contextmanager
def _file_lock(folder: Path) -> Iterator[str]:
    """The kernel releases this lock when its holder dies. filelock closes it in forked children."""
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _acquire(lock, folder)
    except OSError as error:
        reason = f"Can't write to {folder}: {error.strerror}. Choose another --output-dir."
        raise InputError(reason) from None
    released = threading.Event()
    toucher = threading.Thread(target=_touch, args=(folder, released), name="lock", daemon=True)
    try:
        toucher.start()
        yield uuid.uuid4().hex
    finally:
        released.set()
        lock.release()
        toucher.join(LEASE_SECONDS)


def _acquire(lock: filelock.BaseFileLock, folder: Path) -> None:
    """Give way to another run at once, but outwait those who only ask `is_locked`."""
    deadline = time.monotonic() + LEASE_SECONDS
    while True:
        try:
            lock.acquire()
            return
        except filelock.Timeout:
            if is_locked(folder) is not False or time.monotonic() > deadline:
                raise _in_use(folder) from None
        time.sleep(0.01)


def _touch(folder: Path, released: threading.Event) -> None:
    """Show signs of life to other machines, from which some mounts hide a lock."""
    while True:
        with suppress(OSError):
            os.utime(folder / LOCK)
        if released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            return


class _Seen(NamedTuple):
    content: bytes | None = None
    etag: str | None = None

    def names(self, token: str) -> bool:
        return token.encode() in (self.content or b"")

    def describe_holder(self) -> str:
        with suppress(ValueError, KeyError, TypeError):
            return f" ({json.loads(self.content or b'')['holder']})"
        return ""


def _read(folder: Folder) -> _Seen:
    try:
        # The ETag comes first: if the file changes in between, a write with this one is refused.
        etag = folder.etag(LOCK)
        return _Seen(folder.read(LOCK), etag)
    except FileNotFoundError:
        return _Seen()


class _Lease:
    """A lock for object stores: a file that its holder keeps rewriting.

    It has expired if it doesn't change for LEASE_SECONDS. A new run watches it for changes instead
    of reading a timestamp, so the machines' clocks need not agree. On S3, each write succeeds only
    if the file is still as its writer last saw it.
    """

    def __init__(self, folder: Folder, on_lost: Callable[[], None]) -> None:
        self._folder = folder
        self._on_lost = on_lost
        self._token = uuid.uuid4().hex
        self._interval = LEASE_SECONDS / RENEWALS_PER_LEASE
        self._released = threading.Event()

    @contextmanager
    def held(self, emit: Listener) -> Iterator[str]:
        try:
            self._write(self._wait_for_expiry(emit), renewal=0)
        except RunError as error:
            raise InputError(f"{error} Check --output-dir and your access to it.") from None
        # If a store ignores conditions and two runs found it free, the last to write gets it.
        time.sleep(self._interval / 3)
        if not (seen := _read(self._folder)).names(self._token):
            raise _in_use(self._folder, seen.describe_holder())
        renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
        renewer.start()
        try:
            yield self._token
        finally:
            self._released.set()
            renewer.join(LEASE_SECONDS)  # If the store is out of reach, the lease expires instead.

    def _wait_for_expiry(self, emit: Listener) -> _Seen:
        first = _read(self._folder)
        if first.content is None:
            return first
        emit(Activity(f"Waiting up to {LEASE_SECONDS:.0f} s for an earlier run's lock to expire"))
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(self._interval / 3)
            if (now := _read(self._folder)).content is None:
                return now
            if now != first:
                raise _in_use(self._folder, now.describe_holder())
        return first

    def _renew(self) -> None:
        """Keep the lease until it is released, and then remove it."""
        for renewal in itertools.count(1):
            released = self._released.wait(self._interval)
            try:
                # A missing lock is lost too: another run may have taken it over and finished.
                if not (seen := _read(self._folder)).names(self._token):
                    if not self._released.is_set():
                        self._on_lost()
                    return
                if released:
                    self._folder.replace_if(LOCK, None, seen.etag)
                else:
                    self._write(seen, renewal)
            except Exception:
                logger.warning("Could not reach the lock on %s", self._folder, exc_info=True)
            if released:
                return

    def _write(self, seen: _Seen, renewal: int) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        content = {"holder": holder, "token": self._token, "renewal": renewal, "time": time.time()}
        self._folder.replace_if(LOCK, json.dumps(content).encode(), seen.etag)
