"""Find how much memory there is, and say which options to change when it runs out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from isotrain.errors import RunError

if TYPE_CHECKING:
    import torch

TRAINING_ADVICE = (
    "To use less memory, lower --micro-batch-tokens or --max-length, add "
    "--gradient-checkpointing or --lora-rank, or shard over several devices with --strategy fsdp "
    "or zero3."
)
INFERENCE_ADVICE = (
    "To use less memory, lower --micro-batch-tokens or --workers, or add --precision bf16."
)
# torch raises OutOfMemoryError only on CUDA. On the CPU it raises a plain RuntimeError.
_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
# For cgroup versions 2 and 1: the files of the limit and the usage, and memory.stat's prefix.
_CGROUP_V2 = "memory.max", "memory.current", ""
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


class HostMemory(NamedTuple):
    total: int
    available: int


def free_memory(device: "torch.device") -> int:
    """The bytes that this process can still allocate. CPU workers on one machine share them."""
    if device.type != "cuda":
        return host_memory().available
    import torch

    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def release_freed_memory() -> None:
    """Return the heap's holes to the system. Call it between large, short-lived tensors.

    Small allocations land in the holes that such tensors leave, so glibc can't use them again.
    """
    if (libc := glibc()) is not None:
        libc.malloc_trim(0)


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def host_memory(root: Path = Path("/")) -> HostMemory:
    """The RAM that this process may use, which in a container is less than the machine has."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder, (limit_file, usage_file, prefix) in _memory_cgroups(root):
        with suppress(OSError, ValueError):  # Version 2 spells no limit "max".
            limit = int((folder / limit_file).read_text())
            total, available = min(total, limit), min(available, limit)
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # The usage includes cached files, which the kernel drops when it needs the room.
            cached = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            used = int((folder / usage_file).read_text()) - cached
            available = min(available, max(0, limit - used))
    return HostMemory(total, available)


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's cgroup and all those above it, since the limit of each one applies."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    mount = root / "sys/fs/cgroup"
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:
                yield mount / level, _CGROUP_V2
            elif "memory" in controllers.split(","):
                yield mount / "memory" / level, _CGROUP_V1


def is_out_of_memory(error: BaseException) -> bool:
    says_so = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)
    return says_so or isinstance(error, MemoryError)


@contextmanager
def out_of_memory_explained(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            detail = f" ({str(error).splitlines()[0][:200]})" if str(error) else ""
            raise RunError(f"A worker ran out of memory{detail}. {advice}") from error
        raise
