"""Tells Lightning about workers that are running already."""

import atexit
import os

import torch.distributed as dist
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from isotrain.integrations.steps import require_world_size
from isotrain.user_loop.current import current_worker
from isotrain.workers import group
from isotrain.workers.process import start_lone_group


class RunningWorkers(TorchElasticEnvironment):
    """As under torchrun, Lightning starts no processes and can't change their number."""

    def __init__(self) -> None:
        worker = current_worker()
        self.device, self._rank, self._size = worker.device, worker.rank, worker.world_size
        if worker.world_size == 1 and not dist.is_initialized():
            # The group lasts until the process exits, as sharded weights need it after `fit` too.
            start_lone_group(worker.device)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        require_world_size(
            group.world_size(), self._size, "Start the workers with isotrain.launch."
        )

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self._rank))

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", 0)))
