"""Process-wide settings that a job needs while it runs.

A single worker runs in the user's own process, so the settings must be undone afterwards.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
import torch.distributed as dist

from isotrain.system.memory import glibc, release_freed_memory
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


def prompt_release(
    device: torch.device, *, even_alone: bool = False
) -> AbstractContextManager[None]:
    """Make glibc give large blocks back to the system as soon as they are freed.

    By default it keeps them in a heap, where each gathered or recomputed layer leaves a hole that
    the next can't use. The holes add up to more memory than sharding saves.
    """
    wanted = even_alone or dist.get_world_size() > 1
    return _malloc_settings(device, {_M_MMAP_THRESHOLD: 256 * 2**10} if wanted else {})


def reusing_memory(device: torch.device) -> AbstractContextManager[None]:
    """Make glibc keep its heap between passes, so that each doesn't fault the pages in again."""
    return _malloc_settings(device, {_M_MMAP_THRESHOLD: 32 * 2**20, _M_TRIM_THRESHOLD: -1})


@contextmanager
def _malloc_settings(device: torch.device, settings: dict[int, int]) -> Iterator[None]:
    libc = glibc()
    if device.type != "cpu" or not settings or libc is None:
        yield
        return
    for setting in settings.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        # The old values can't be read. glibc's automatic tuning converges on these.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        release_freed_memory()


@contextmanager
def kernels_for(precision: str) -> Iterator[None]:
    """Choose a GPU's kernels: TF32 products if they were asked for, and never cuDNN's attention.

    cuDNN builds a plan for each new shape, which takes longer than a whole step, and rows that
    are sorted by length give a new shape in almost every pass.
    """
    cuda = torch.backends.cuda
    with ExitStack() as undo:
        undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        cuda.enable_cudnn_sdp(False)
        if precision == "tf32":
            undo.enter_context(replaced(cuda.matmul, "allow_tf32", True))
        yield


def free_memory(device: torch.device) -> None:
    """Free a sharded model that has been dropped. Its hooks hold it in reference cycles."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
