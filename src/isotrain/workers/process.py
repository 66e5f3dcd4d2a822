"""Process-wide settings that a job needs while it runs.

A single worker runs in the user's own process, so the settings must be undone afterwards.
"""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from isotrain.system.overrides import environment, replaced
from isotrain.workers.machine import BACKENDS, LOOPBACK_COLLECTIVES

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def start_lone_group(device: torch.device) -> None:
    """Start a default process group of one worker, which sharding libraries need."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    # Even a group of one would listen on a public address, and torch installs its own excepthook.
    with environment(LOOPBACK_COLLECTIVES), replaced(sys, "excepthook", sys.excepthook):
        dist.init_process_group(BACKENDS[device.type], store=store, rank=0, world_size=1)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Use the default process group if there is one, or else a group of one for this block."""
    with ExitStack() as undo:
        if not dist.is_initialized():
            start_lone_group(device)
            undo.callback(dist.destroy_process_group)
            undo.enter_context(environment(LOOPBACK_COLLECTIVES))
        yield


@contextmanager
def prompt_release(device: torch.device) -> Iterator[None]:
    """Make glibc give large blocks back to the system as soon as they are freed.

    By default it keeps them in a heap, where each gathered layer leaves a hole that the next
    can't use. The holes add up to more memory than sharding saves.
    """
    if device.type != "cpu" or dist.get_world_size() == 1 or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 256 * 2**10)
    try:
        yield
    finally:
        # The old values can't be read. glibc's automatic tuning converges on these.
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


@contextmanager
def attention_for_varying_shapes() -> Iterator[None]:
    """Keep torch from choosing cuDNN's attention, which it prefers on recent GPUs.

    cuDNN builds a plan for each new shape, which takes longer than a whole step, and rows that
    are sorted by length give a new shape in almost every pass.
    """
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def free_memory(device: torch.device) -> None:
    """Free a sharded model that has been dropped. Its hooks hold it in reference cycles."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
