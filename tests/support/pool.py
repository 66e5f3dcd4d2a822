"""Real worker processes that tests share, because each takes seconds to import its libraries."""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
from pathlib import Path

from isotrain.workers.base import Supervision
from isotrain.workers.fork_server import ForkServer
from isotrain.workers.launchers import LAUNCHERS
from isotrain.workers.local import LocalLauncher
from isotrain.workers.machine import usable_cores
from isotrain.workers.worker_group import WorkerGroup
from tests.support.heap import freeze_new_imports

# DeepSpeed is left out, because it must first be imported with the settings that isotrain gives it.
_IMPORTS = [
    *("torch._dynamo", "torch.distributed.fsdp", "accelerate", "peft", "sklearn.metrics"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
    *("isotrain.api", "isotrain.commands.supervising", "isotrain.workloads.text.preparation"),
]


class WorkerPool:
    """One live group for each worker count. Each job sees the caller's cwd and environment."""

    def __init__(self):
        self._groups = {}
        self._servers = []
        self._environment = os.environ | {"OMP_NUM_THREADS": "1"}  # Before any test changes it.
        self._logs = tempfile.TemporaryDirectory(prefix="pool-logs-")

    def run(self, workers, job, *, threads=None):
        """Run `job(worker)` on `workers` CPU processes and return rank 0's result."""
        threads = threads or max(1, usable_cores() // workers)
        return self.group(workers).run(job, Supervision(Path(self._logs.name)), threads)

    def group(self, workers, device_type="cpu"):
        key = workers, device_type
        if key not in self._groups or self._groups[key].closed:
            self._groups[key] = self._start(workers, device_type)
        return self._groups[key]

    def _start(self, workers, device_type):
        while len(self._servers) < min(workers, 2):
            self._servers.append(ForkServer(_IMPORTS, self._environment))
        return _PooledGroup(workers, device_type, _InTurn(self._servers))

    def install(self, monkeypatch):
        """Make the local launcher that `open_launcher` returns use this pool's groups."""
        monkeypatch.setattr(PooledLauncher, "pool", self)
        monkeypatch.setitem(LAUNCHERS, "local", f"{__name__}:PooledLauncher")

    def close(self):
        while self._groups:
            self._groups.popitem()[1].close()
        for server in self._servers:
            server.close()
        self._logs.cleanup()


class _InTurn:
    """Forks of one server hash strings alike. With two servers, workers disagree on the order of a
    set, as they do on Ray and under torchrun."""

    def __init__(self, servers):
        self.scratch, self._turns = servers[0].scratch, itertools.cycle(servers)

    def fork(self, connection):
        return next(self._turns).fork(connection)


class _PooledGroup(WorkerGroup):
    def run(self, job, *arguments):
        return super().run(functools.partial(_in_a_used_worker, job), *arguments)


def _in_a_used_worker(job, worker):
    freeze_new_imports()
    if s3fs := sys.modules.get("s3fs"):  # A kept client points at an earlier test's server.
        s3fs.S3FileSystem.clear_instance_cache()
    return job(worker)


class PooledLauncher(LocalLauncher):
    pool = None

    def warming_up(self, modules):
        self.hardware()
        return contextlib.nullcontext()

    def worker_group(self, size, device_type):
        return contextlib.nullcontext(self.pool.group(size, device_type))
