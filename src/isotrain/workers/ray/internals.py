"""Every use of Ray's private names. Each is a setting that Ray offers no argument for."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ray import _raylet
from ray._private import auto_init_hook, ray_constants, utils, worker

from isotrain.system.overrides import replaced

_forwarded = logging.getLogger("ray.forwarded")


def _log_forwarded(data: Mapping[str, Any], ignore_prefix: bool = False) -> None:
    for line in data.get("lines", []):
        if data.get("pid") == "autoscaler" and ":event_summary:" not in line:
            continue  # A status table every five seconds.
        if "State API may be temporarily unavailable" in line:
            continue  # Ray Train logs this every second when there is no dashboard.
        _forwarded.info("(%s %s) %s", data.get("actor_name") or "process", data.get("pid"), line)


OVERRIDES: list[tuple[object, str, object]] = [
    # Both are read from the environment when Ray is imported, which may have happened already.
    # To connect to a loopback address, Ray would first connect a socket to a public DNS server.
    (ray_constants, "ENABLE_RAY_CLUSTER", False),
    # Under `uv run`, Ray would upload the project and install it again for the workers.
    (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    # A call that came just after `ray.shutdown` would start a Ray with none of these settings.
    (auto_init_hook, "enable_auto_connect", False),
    # The default of twenty retries takes minutes to fail on a port that isn't Ray's.
    (ray_constants, "NUM_REDIS_GET_RETRIES", 2),
    # Ray can only print workers' output or drop it, and always prints its warnings. Log both.
    (worker, "print_to_stdstream", _log_forwarded),
    # Ray's SIGTERM handler would exit at once. isotrain's saves a checkpoint first.
    (utils, "set_sigterm_handler", lambda handler: None),
]


@contextlib.contextmanager
def driver_settings() -> Iterator[None]:
    """Keep this open from before `ray.init` until after `ray.shutdown`."""
    with contextlib.ExitStack() as stack:
        for module, name, value in OVERRIDES:
            stack.enter_context(replaced(module, name, value))
        forget_token()
        stack.callback(forget_token)
        yield


def stop_data_executors() -> None:
    """Ray Data leaves its thread running if it is interrupted before its first result."""
    thread: Any
    for thread in threading.enumerate():
        if type(thread).__name__ == "StreamingExecutor":
            thread.shutdown(force=True)


def forget_token() -> None:
    """Ray caches its authentication token for the whole process, but each cluster has its own."""
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
