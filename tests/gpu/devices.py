"""The device that these tests use, and a way to put several workers on a single GPU."""

from functools import partial

import torch

from isotrain.system.overrides import environment
from isotrain.workers.machine import claim_device, local_hardware
from tests.support.pool import PooledLauncher

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


class SharingLauncher(PooledLauncher):
    """NCCL refuses two workers on one GPU, so these exchange their CUDA tensors through gloo."""

    def hardware(self):
        return local_hardware(self.placement.device, workers_here=1)

    def worker_group(self, size, device_type):
        return super().worker_group(size, device_type if size == 1 else "cpu")

    def run(self, job, supervision):
        return super().run(partial(_on_first_device, job, self.hardware().device_type), supervision)


def _on_first_device(job, device_type, worker):
    worker.device = claim_device(device_type, 0)
    variables = {"LOCAL_RANK": "0", "ACCELERATE_USE_CPU": None} if device_type == "cuda" else {}
    with environment(variables):
        return job(worker)
