"""Tells Lightning about workers that are running already."""

import atexit
import os
from contextlib import ExitStack

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment

from isotrain.integrations.steps import require_world_size
from isotrain.user_loop.current import current_worker
from isotrain.workers import group
from isotrain.workers.process import process_group

_until_exit = ExitStack()
atexit.register(_until_exit.close)


class RunningWorkers(ClusterEnvironment):
    def __init__(self) -> None:
        worker = current_worker()
        self.device, self._rank, self._size = worker.device, worker.rank, worker.world_size
        if worker.world_size == 1:
            # Outside `launch` there is no group yet. Sharded weights need it after `fit` too.
            _until_exit.enter_context(process_group(worker.device))
        require_world_size(
            group.world_size(), self._size, "Start the workers with isotrain.launch."
        )

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self._rank))

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", 0)))

    def set_world_size(self, size: int) -> None:
        """The launcher has decided, whatever Trainer's `devices` says."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided, whatever Trainer's `devices` says."""
