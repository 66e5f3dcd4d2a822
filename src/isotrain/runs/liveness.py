"""Tell a run that is training from one that was killed. Both say "running" in run.json.

Looking writes nothing, and never keeps a run from starting.
"""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from isotrain.runs import lock
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.storage import Folder

State = Literal["running", "dead", "stopped", "failed", "finished"]

_PHRASES: dict[State, str] = {
    "running": "is still training",
    "dead": "died",
    "stopped": "was stopped",
    "failed": "failed",
    "finished": "has finished",
}
_LARGEST_CLOCK_ERROR_SECONDS = 900.0
"""S3 refuses a machine whose clock is further out than this."""


def state_of(folder: Folder, record: RunRecord) -> State:
    """On a store or from another machine, this takes up to a lease's time. See `is_held`."""
    while record.status == "running":
        if is_held(folder, record.start.machine if record.start else None):
            return "running"
        # The run may have ended, or started again, since `record` was read.
        seen, record = record, read_record(folder) or record
        if record.status == "running" and record.invocation == seen.invocation:
            return "dead"
    return record.status


def describe_state(state: State) -> str:
    """Words to follow "The run", such as "died"."""
    return _PHRASES[state]


def advice(folder: Folder, record: RunRecord) -> str:
    """What to do about a run that has not got far enough, without the final full stop."""
    if (state := state_of(folder, record)) == "running":
        return "The run is still training, so wait for it"
    if state == "finished":
        return "The run has finished, so restore its files"
    return f"The run {_PHRASES[state]}, so resume it with the command that `isotrain status` gives"


def is_held(folder: Folder, machine: str | None = None) -> bool:
    """Whether a live process holds the folder's lock. `machine` is where it was taken, if known.

    The kernel answers at once for its own machine. Otherwise the lock is watched for a renewal.
    """
    if folder.local_path is not None:
        locked = lock.is_locked(folder.local_path)
        if locked or (locked is False and machine in (None, this_machine())):
            return locked
    return _is_renewed(folder)


def this_machine() -> str:
    """The boot's id, if there is one: containers that share a kernel also share its locks."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


class _Renewal(NamedTuple):
    mark: object
    time: float | None
    """By another machine's clock, so it only decides how long to wait."""


def _is_renewed(folder: Folder) -> bool:
    if (first := _last_renewal(folder)) is None:
        return False
    age = max(0.0, time.time() - first.time) if first.time else 0.0
    if age > _LARGEST_CLOCK_ERROR_SECONDS:
        return False
    interval = lock.LEASE_SECONDS / lock.RENEWALS_PER_LEASE
    deadline = time.monotonic() + max(lock.LEASE_SECONDS - age, 2 * interval)
    while time.monotonic() < deadline:
        time.sleep(interval / 6)
        if (now := _last_renewal(folder)) != first:
            return now is not None
    return False


def _last_renewal(folder: Folder) -> _Renewal | None:
    try:
        if folder.local_path is not None:
            path = folder.local_path / lock.LOCK
            with suppress(PermissionError):  # Opening it makes NFS drop the time that it cached.
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            status = path.stat()
            return _Renewal(status.st_mtime_ns, status.st_mtime)
        content = folder.read(lock.LOCK)
    except FileNotFoundError:
        return None
    with suppress(ValueError, KeyError, TypeError):
        return _Renewal(content, float(json.loads(content)["time"]))
    return _Renewal(content, None)
