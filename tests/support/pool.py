"""Real worker processes that tests share, because each takes seconds to import its libraries."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

from isotrain.workers.base import Supervision
from isotrain.workers.launchers import LAUNCHERS
from isotrain.workers.local import LocalLauncher
from isotrain.workers.machine import usable_cores
from isotrain.workers.worker_group import WorkerGroup
from tests.support.forking import ForkServer, forked_from
from tests.support.heap import freeze_new_imports

# DeepSpeed is left out, because it must first be imported with the settings that isotrain gives it.
_IMPORTS = """
import torch._dynamo, torch.distributed.fsdp
import accelerate, peft, sklearn.metrics
from transformers import BertModel, GPT2Model, LlamaModel
import isotrain.api, isotrain.commands.train
"""


class WorkerPool:
    """One live group for each worker count. Each job sees the caller's cwd and environment."""

    def __init__(self):
        self._groups = {}
        self._servers = []
        self._environment = dict(os.environ)  # Before any test changes it.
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
        group = _PooledGroup(workers, device_type)
        if device_type == "cpu":
            # Forks of one server hash strings alike. With two servers, workers still disagree on
            # the order of a set, as fresh processes do.
            while len(self._servers) < min(workers, 2):
                self._servers.append(ForkServer(_IMPORTS, self._environment))
            with forked_from(*self._servers):
                group.warm_up([], threads=1)
        return group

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


class _PooledGroup(WorkerGroup):
    def run(self, job, *arguments):
        return super().run(functools.partial(_with_frozen_imports, job), *arguments)


def _with_frozen_imports(job, worker):
    freeze_new_imports()
    return job(worker)


class PooledLauncher(LocalLauncher):
    pool = None

    def worker_group(self, size, device_type):
        return contextlib.nullcontext(self.pool.group(size, device_type))
