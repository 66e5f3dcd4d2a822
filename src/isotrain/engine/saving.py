"""Save checkpoints in the background, from all workers together."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from typing import Self

import torch.distributed as dist
from torch import Tensor, nn

from isotrain.errors import DivergedError, IsotrainError, RunError, StoppedError
from isotrain.runs.checkpoints import Checkpoints, EvaluationState, FileEntry
from isotrain.runs.lock import LockLostError
from isotrain.runs.metrics import MetricsLog
from isotrain.runs.slice_files import write_slices
from isotrain.runs.state import WEIGHT, Slice, StateShare
from isotrain.strategies.base import Strategy
from isotrain.system import progress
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
        self._group: dist.ProcessGroup | None = None
        if group.world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=group.TIMEOUT)
        self.saved_at = time.monotonic()
        self.newest: str | None = None
        """The location of the last checkpoint that this saver completed."""

    @progress.during("saving")
    def save(self, step: int, state: EvaluationState, *, final: bool = False) -> None:
        """Start a save. A `final` one needn't copy the state, because no step will change it."""
        self.wait()
        share = self._strategy.state()
        slices = list(share.slices)
        if group.rank() == 0:
            for name, buffer in persistent_buffers(self._strategy.objective.model).items():
                slices.append(Slice(name, WEIGHT, tuple(buffer.shape), 0, buffer.flatten()))
        copies = []
        for each in slices:
            copies.append(replace(each, values=each.values.detach().to("cpu", copy=not final)))
            progress.advance()
        self._writing = Future()
        arguments = self._writing, step, state, replace(share, slices=copies)
        # A daemon thread, so that this worker can exit if the thread is waiting for a dead peer.
        Thread(target=self._write, args=arguments, name="checkpoint", daemon=True).start()
        self.saved_at = time.monotonic()

    @progress.during("saving")
    def wait(self) -> None:
        """Block until the current save is complete. Raises if it failed."""
        if self._writing is not None:
            self._writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self._writing.result()

    def __enter__(self) -> Self:
        return self

    @progress.during("saving")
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
        try:
            self._write_together(step, state, share)
        except LockLostError as error:
            done.set_exception(error)
        except RunError as error:
            message = (
                f"The checkpoint of step {step} was not saved. {error} Earlier checkpoints "
                "are intact: fix the cause, then run the same command again."
            )
            done.set_exception(RunError(message))
        except BaseException as error:
            done.set_exception(error)
        else:
            self.newest = str(self._checkpoints.folder_of(step))
            done.set_result(None)

    def _write_together(self, step: int, state: EvaluationState, share: StateShare) -> None:
        checkpoints = self._checkpoints

        def write() -> tuple[dict[str, FileEntry], dict[str, int]]:
            return write_slices(checkpoints.folder_of(step), share.slices), share.optimizer_steps

        def commit() -> None:
            if self._log is not None:
                checkpoints.require_lock()
                self._log.make_durable()
            files = {name: entry for written, _ in shares for name, entry in written.items()}
            steps = {name: count for _, counts in shares for name, count in counts.items()}
            checkpoints.commit(step, state, files, steps)
            checkpoints.prune(step, self._keep)

        prepare = checkpoints.require_lock if self.newest else checkpoints.remove_unfinished
        group.on_first_worker(prepare, self._group)
        try:
            shares = group.on_every_worker(write, self._group)
            share.slices.clear()
            group.on_first_worker(commit, self._group)
        except RunError:
            # Every worker gets here, so none ends the job while the first one is removing files.
            with suppress(IsotrainError):
                group.on_first_worker(lambda: checkpoints.abandon(step), self._group)
            raise


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong to the model's state, such as running statistics."""
    # state_dict() lists them too, but calling it would run the sharded strategies' hooks.
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
