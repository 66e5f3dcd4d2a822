"""Detect this machine's cores and GPUs, and assign them to workers."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from isotrain.config.layout import Placement
from isotrain.errors import InputError
from isotrain.system.overrides import environment
from isotrain.workers.threads import requested_threads

if TYPE_CHECKING:
    import torch

BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}

_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK_COLLECTIVES = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}


@dataclass(frozen=True)
class Hardware:
    """The workers' device type, which may differ from the driver's."""

    device_type: Literal["cpu", "cuda"]
    supports_bf16: bool = False
    memory_bytes: int = 0
    """The size of one GPU's memory, or 0 on a CPU."""


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores this process may use, which in a container are fewer than the machine has."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # No limit is spelt "max" by cgroup version 2, and -1 by version 1.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((cgroup / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def threads_for(placement: Placement, workers_here: int) -> int:
    """--exact comes before the environment, which must not change an exact run's bytes."""
    share = max(1, usable_cores() // workers_here)
    return placement.fixed_threads or requested_threads() or share


def tokenizer_threads(options: object) -> contextlib.AbstractContextManager[None]:
    """Hold the tokenizer, which would take every core, to the threads of this machine's workers.

    Its pool is made on first use, and reads no variable but its own. Arrow's reads OMP_NUM_THREADS.
    """
    placement = options if isinstance(options, Placement) else Placement()
    each = placement.threads_per_worker or requested_threads()
    if each is None or "RAYON_NUM_THREADS" in os.environ:
        return contextlib.nullcontext()
    workers = max(placement.worker_range[1], int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    return environment({"RAYON_NUM_THREADS": str(min(each * workers, usable_cores()))})


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def local_hardware(wanted: str, workers_here: int) -> Hardware:
    """Choose the device type for workers on this machine. Each CUDA worker needs its own GPU."""
    if wanted == "cpu":
        return Hardware("cpu")
    import torch

    gpus = torch.cuda.device_count()
    if wanted == "auto" and gpus == 0:
        return Hardware("cpu")
    if gpus < workers_here:
        remedy = f"--workers {gpus}, or --device cpu" if gpus else "--device cpu"
        raise InputError(
            f"Not enough GPUs on this machine: wanted {workers_here} (one for each worker), "
            f"available {gpus}. Use {remedy}, or join a cluster with --address."
        )
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware("cuda", bf16, torch.cuda.get_device_properties(0).total_memory)


def claim_device(device_type: str, index: int) -> torch.device:
    import torch

    if device_type == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    """The device's model name. It decides which kernels run, and so how results are rounded."""
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def accelerate_environment(device_type: str) -> dict[str, str]:
    """Without this, Accelerate on CPU silently trains a separate model in each worker."""
    return {"ACCELERATE_USE_CPU": "1"} if device_type == "cpu" else {}
