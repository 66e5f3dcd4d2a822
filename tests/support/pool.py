"""Real worker processes that tests share, because each takes seconds to import its libraries."""

import contextlib
import tempfile
from pathlib import Path

from isotrain.workers.launchers import LAUNCHERS
from isotrain.workers.launchers.base import Supervision
from isotrain.workers.launchers.local import LocalLauncher
from isotrain.workers.launchers.machine import usable_cores
from isotrain.workers.launchers.worker_group import WorkerGroup


class WorkerPool:
    """One live group for each worker count. Each job sees the caller's cwd and environment."""

    def __init__(self):
        self._groups = {}
        self._logs = tempfile.TemporaryDirectory(prefix="pool-logs-")

    def run(self, workers, job, *, threads=None):
        """Run `job(worker)` on `workers` CPU processes and return rank 0's result."""
        threads = threads or max(1, usable_cores() // workers)
        return self.group(workers).run(job, Supervision(Path(self._logs.name)), threads)

    def group(self, workers, device_type="cpu"):
        key = workers, device_type
        if key not in self._groups or self._groups[key].closed:
            self._groups[key] = WorkerGroup(workers, device_type)
        return self._groups[key]

    def install(self, monkeypatch):
        """Make the local launcher that `open_launcher` returns use this pool's groups."""
        monkeypatch.setattr(PooledLauncher, "pool", self)
        monkeypatch.setitem(LAUNCHERS, "local", f"{__name__}:PooledLauncher")

    def close(self):
        while self._groups:
            self._groups.popitem()[1].close()
        self._logs.cleanup()


class PooledLauncher(LocalLauncher):
    pool = None

    def worker_group(self, size, device_type):
        return contextlib.nullcontext(self.pool.group(size, device_type))
