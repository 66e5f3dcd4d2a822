"""Connect the driver to a Ray cluster, capture Ray's logs, and undo its changes afterwards."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from isotrain.errors import InputError, WorkerLostError
from isotrain.system.library_logs import RedactingFormatter
from isotrain.system.overrides import environment, replaced
from isotrain.workers.ray.internals import driver_settings, stop_data_executors

_REMEDY = (
    "Give the head node's HOST:PORT (Ray's default port is 6379) or auto, on a machine that is "
    "part of the cluster. From anywhere else, use `ray job submit -- isotrain ...`."
)


def check_address(address: str, timeout: float) -> None:
    """Refuse an address that can't work, which Ray itself would retry for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError("it is not of the form HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), min(timeout, 20)).close()
    except (OSError, ValueError) as error:
        raise InputError(f"Can't join a Ray cluster at {address}: {error}. {_REMEDY}") from None


@contextlib.contextmanager
def connected(address: str, runtime_env: dict[str, Any] | None) -> Iterator[None]:
    # Ray points this variable at its own debugger, and never restores it.
    debugger = {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}
    with driver_settings(), environment(debugger):
        try:
            with _signal_handlers_kept():
                ray.init(address, runtime_env=runtime_env)
        except (ValueError, TypeError) as error:
            ray.shutdown()
            raise InputError(f"Ray refused --address or --runtime-env: {error}") from error
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            ray.shutdown()
            raise InputError(f"Can't join a Ray cluster at {address}: {error} {_REMEDY}") from error
        try:
            yield
        finally:
            with _signal_handlers_kept():
                stop_data_executors()
                ray.shutdown()


@contextlib.contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """Ray's core installs and removes a SIGTERM handler without Python's knowledge."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def on_node(node_id: str | None = None) -> dict[str, Any]:
    """Options for a task or actor that reserves no CPU, on `node_id` or else the caller's node."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, False)}


def fetch(reference: Any, timeout: float | None = None) -> Any:
    """Like `ray.get`, but an exception from a signal handler comes through unchanged."""
    return reference.future().result(timeout)


def worker_lost(detail: str, who: str = "A worker") -> WorkerLostError:
    return WorkerLostError(
        f"{who} was lost: its node went away, or it was killed, usually for running out of "
        f"memory. {detail}"
    )


class RayLog(logging.Handler):
    """Writes Ray's and its workers' output to `ray.log`, buffering it until `write_to`."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(RedactingFormatter("%(asctime)s %(message)s"))
        self._file: Path | None = None
        self._held: list[str] = []

    def write_to(self, log_dir: Path) -> None:
        log_dir.mkdir(parents=True, exist_ok=True)
        self._file = log_dir.absolute() / "ray.log"

    def emit(self, record: logging.LogRecord) -> None:
        self._held = [*self._held[-1000:], self.format(record) + "\n"]
        if self._file:
            with contextlib.suppress(OSError), self._file.open("a", errors="replace") as file:
                file.writelines(self._held)
                self._held = []

    def capturing(self, name: str) -> contextlib.AbstractContextManager[None]:
        return replaced(logging.getLogger(name), "handlers", [self])
