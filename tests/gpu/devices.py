"""The device that these tests use, and a way to run more workers than there are GPUs."""

from functools import partial

import torch

from isotrain.system.overrides import environment
from isotrain.workers.machine import claim_device, local_hardware
from tests.support.pool import PooledLauncher

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
GPUS = torch.cuda.device_count()
AMPERE = ON_GPU and torch.cuda.get_device_capability() >= (8, 0)
"""Whether this is an Ampere GPU or a later one, which has bf16 and TF32."""


class SharingLauncher(PooledLauncher):
    """NCCL refuses two workers on one GPU, so these exchange their CUDA tensors through gloo."""

    def __new__(cls, placement):
        enough = placement.worker_range[1] <= GPUS
        return PooledLauncher(placement) if enough else super().__new__(cls)

    def hardware(self):
        return local_hardware(self.placement.device, workers_here=1)

    def worker_group(self, size, device_type):
        return super().worker_group(size, "cpu")

    def run(self, job, supervision):
        return super().run(partial(_on_first_device, job, self.hardware().device_type), supervision)


def _on_first_device(job, device_type, worker):
    worker.device = claim_device(device_type, 0)
    variables = {"LOCAL_RANK": "0", "ACCELERATE_USE_CPU": None} if device_type == "cuda" else {}
    with environment(variables):
        return job(worker)
