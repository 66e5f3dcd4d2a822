"""Give a launched function the same environment under every launcher."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist

from isotrain.errors import InputError
from isotrain.system.overrides import environment, replaced
from isotrain.workers.base import Worker
from isotrain.workers.machine import accelerate_environment
from isotrain.workers.process import process_group


@contextmanager
def as_under_torchrun(worker: Worker) -> Iterator[None]:
    """Provide torchrun's variables and a process group, even to one worker in the user's process.

    With the variables but no group, Accelerate would start one that listens on every interface.
    """
    variables: dict[str, str | None] = {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),  # Otherwise Accelerate changes it.
        "MASTER_PORT": os.environ.get("MASTER_PORT"),  # Accelerate sets it and never unsets it.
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
        stack.enter_context(_default_group_kept())
        _reset_accelerate()
        stack.callback(_reset_accelerate)
        yield


@contextmanager
def prints_copied(send: Callable[[str], None]) -> Iterator[None]:
    """Pass what is printed to `send` as well, in whole lines."""
    copy = _Tee(sys.stdout, send)
    try:
        with redirect_stdout(copy):
            yield
    finally:
        copy.finish()


class _Tee:
    def __init__(self, stream: Any, send: Callable[[str], None]) -> None:
        self._stream, self._send = stream, send
        self._sender: int | None = os.getpid()  # A forked DataLoader worker must not send.
        self._unsent = ""

    def write(self, text: str) -> int:
        if os.getpid() == self._sender:
            lines, newline, self._unsent = (self._unsent + text).rpartition("\n")
            if newline:
                self._send(lines + newline)
        self._stream.write(text)  # Under Ray this returns None, not a count.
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
def _default_group_kept() -> Iterator[None]:
    """Stop `Accelerator.end_training` destroying the default group, which the launcher needs."""
    destroy = dist.destroy_process_group

    def destroy_unless_default(group: dist.ProcessGroup | None = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            destroy(group)

    with replaced(dist, "destroy_process_group", destroy_unless_default):
        yield


def _reset_accelerate() -> None:
    """Accelerate's state is global to the process, and only private methods can reset it."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
