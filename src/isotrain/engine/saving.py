"""Save checkpoints in the background, from all workers together."""

import time
from concurrent.futures import Future, wait
from dataclasses import replace
from threading import Thread
from typing import Self

import torch.distributed as dist
from torch import Tensor, nn

from isotrain.errors import DivergedError, RunError, StoppedError
from isotrain.runs.checkpoints import Checkpoints, EvaluationState
from isotrain.runs.metrics import MetricsLog
from isotrain.runs.slices import write_slices
from isotrain.runs.state import WEIGHT, Slice, StateShare
from isotrain.strategies.base import Strategy
from isotrain.workers import group


class Saver:
    """A save blocks training only to copy the state, and to wait for the previous save."""

    def __init__(
        self, strategy: Strategy, checkpoints: Checkpoints, log: MetricsLog | None, keep: int
    ) -> None:
        self._strategy = strategy
        self._checkpoints = checkpoints
        self._log = log
        self._keep = keep
        self._writing: Future[None] | None = None
        # A separate group keeps the saving thread's collectives from mixing with training's.
        self._group = dist.new_group(backend="gloo") if group.world_size() > 1 else None
        self.saved_at = time.monotonic()
        self.newest: str | None = None
        """The location of the last checkpoint that this saver completed."""

    def save(self, step: int, state: EvaluationState, *, final: bool = False) -> None:
        """Start a save. A `final` one needn't copy the state, because no step will change it."""
        self.wait()
        share = self._strategy.state()
        slices = list(share.slices)
        if group.rank() == 0:
            for name, buffer in persistent_buffers(self._strategy.objective.model).items():
                slices.append(Slice(name, WEIGHT, tuple(buffer.shape), 0, buffer.flatten()))
        copies = [replace(s, values=s.values.detach().to("cpu", copy=not final)) for s in slices]
        self._writing = Future()
        arguments = self._writing, step, state, replace(share, slices=copies)
        # A daemon thread, so that this worker can exit if the thread is waiting for a dead peer.
        Thread(target=self._write, args=arguments, name="checkpoint", daemon=True).start()
        self.saved_at = time.monotonic()

    def wait(self) -> None:
        """Block until the current save is complete. Raises if it failed."""
        if self._writing is not None:
            self._writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """Let the current save finish, unless that means waiting for a worker that may be dead."""
        together = error is None or isinstance(error, StoppedError | DivergedError)
        if self._writing is not None and (together or self._group is None):
            wait([self._writing])
        if together and self._group is not None:
            dist.destroy_process_group(self._group)

    def _write(
        self, done: Future[None], step: int, state: EvaluationState, share: StateShare
    ) -> None:
        folder = self._checkpoints.folder_of(step)

        def commit() -> None:
            if self._log is not None:
                self._log.make_durable()
            files = {name: entry for written, _ in shares for name, entry in written.items()}
            steps = {name: count for _, counts in shares for name, count in counts.items()}
            self._checkpoints.commit(step, state, files, steps)
            self._checkpoints.prune(step, self._keep)

        try:
            shares = group.on_every_worker(
                lambda: (write_slices(folder, share.slices), share.optimizer_steps), self._group
            )
            share.slices.clear()
            group.on_every_worker(commit if group.rank() == 0 else lambda: None, self._group)
        except RunError as error:
            message = (
                f"The checkpoint of step {step} was not saved. {error} Earlier checkpoints "
                "are intact: fix the cause, then run the same command again."
            )
            done.set_exception(RunError(message))
        except BaseException as error:
            done.set_exception(error)
        else:
            self.newest = str(folder)
            done.set_result(None)


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong to the model's state, such as running statistics."""
    # state_dict() lists them too, but calling it would run the sharded strategies' hooks.
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
