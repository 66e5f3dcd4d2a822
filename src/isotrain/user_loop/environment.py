"""What makes one worker's process look like any other's, whichever launcher started it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist

from isotrain.errors import InputError
from isotrain.system.overrides import environment, replaced
from isotrain.workers.launchers.base import Worker
from isotrain.workers.launchers.machine import accelerate_environment
from isotrain.workers.process import process_group


@contextmanager
def as_under_torchrun(worker: Worker) -> Iterator[None]:
    """Torchrun's variables and a process group, even for one worker in the user's process.

    Given the variables alone, Accelerate would open a port of its own on every interface.
    """
    variables: dict[str, str | None] = {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),  # Or Accelerate chooses anew.
        "MASTER_PORT": os.environ.get("MASTER_PORT"),  # Accelerate leaves one behind.
        **accelerate_environment(worker.device.type),
    }
    if worker.world_size == 1:
        variables |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    with ExitStack() as stack:
        stack.enter_context(environment(variables))
        stack.enter_context(process_group(worker.device))
        if dist.get_world_size() != worker.world_size:
            raise InputError(
                f"This process is already one of {dist.get_world_size()} workers, so it can't "
                "launch others. Call the function directly; current_worker() works there too."
            )
        stack.enter_context(_group_kept())
        _forget_accelerate()
        stack.callback(_forget_accelerate)
        yield


@contextmanager
def prints_copied(send: Callable[[str], None]) -> Iterator[None]:
    """Pass what is printed to `send` as well, in whole lines."""
    copy = _Copy(sys.stdout, send)
    try:
        with redirect_stdout(copy):
            yield
    finally:
        copy.finish()


class _Copy:
    def __init__(self, stream: Any, send: Callable[[str], None]) -> None:
        self._stream, self._send = stream, send
        self._sender: int | None = os.getpid()  # A forked loader must keep off the connection.
        self._unsent = ""

    def write(self, text: str) -> int:
        if os.getpid() == self._sender:
            lines, newline, self._unsent = (self._unsent + text).rpartition("\n")
            if newline:
                self._send(lines + newline)
        self._stream.write(text)  # Ray's stream returns nothing.
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def finish(self) -> None:
        self._sender = None
        if self._unsent:
            self._send(self._unsent)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _group_kept() -> Iterator[None]:
    """`Accelerator.end_training` destroys the default group, which the launcher still needs."""
    destroy = dist.destroy_process_group

    def destroy_unless_default(group: dist.ProcessGroup | None = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            destroy(group)

    with replaced(dist, "destroy_process_group", destroy_unless_default):
        yield


def _forget_accelerate() -> None:
    """Accelerate keeps one state for the life of a process, and resets it only in private."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
