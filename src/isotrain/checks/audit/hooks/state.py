"""The state that a worker's hooks share. It decides when an epoch, and the pass, are cut short."""

import os
import pickle
import threading
from contextlib import suppress
from typing import NoReturn

from isotrain.checks.audit import observations
from isotrain.checks.audit.hooks.generators import DrawTracker, global_generators
from isotrain.checks.audit.observations import Epoch, Failure, Step, Trace, WorkerSpec


class WorkerState:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.trace = Trace()
        self.step = Step()
        self.current_epoch: Epoch | None = None
        """The epoch that the script last asked for a batch."""
        self.has_cut_an_epoch = False
        self.loop_draws = DrawTracker(global_generators())
        self._epoch_starts: dict[int, int] = {}
        self._last_step = spec.folder / "last-step"
        self._ending = threading.Lock()

    @property
    def probing(self) -> bool:
        return len(self.trace.steps) < observations.PROBE_STEPS

    def note_training(self) -> None:
        """Record that the current epoch is a training epoch."""
        if self.current_epoch is not None and self.current_epoch.number not in self._epoch_starts:
            self._epoch_starts[self.current_epoch.number] = len(self.trace.steps)
            self.trace.epochs.append(self.current_epoch)

    def feeds_training(self, epoch: Epoch) -> bool:
        return epoch.number in self._epoch_starts

    def feeds_evaluation(self, epoch: Epoch) -> bool:
        evaluated = any(each.epoch is epoch for each in self.trace.evaluations)
        return evaluated and not self.feeds_training(epoch)

    def should_cut(self, epoch: Epoch) -> bool:
        """Epochs after the second get only one step, to reach a final evaluation quickly."""
        if not self.feeds_training(epoch):
            return False
        early = epoch.number in list(self._epoch_starts)[:2]
        taken = len(self.trace.steps) - self._epoch_starts[epoch.number]
        return taken >= (observations.STEPS_PER_EPOCH if early else 1)

    def close_step(self) -> None:
        self.trace.steps.append(self.step)
        self.step = Step()
        steps = len(self.trace.steps)
        if steps >= (observations.PROBE_STEPS if self.spec.replay else observations.MAX_STEPS):
            self.end()
        # Maybe only one worker evaluates, so it announces the last step in a file. The others
        # can't finish that step without it, so they are sure to see the file in time.
        seen_all = self.trace.evaluations and len(self.trace.epochs) > 1
        if seen_all and steps >= observations.ENOUGH_STEPS - 1:
            with suppress(FileExistsError):
                self._last_step.symlink_to(str(steps + 1))
        if self._last_step.is_symlink() and steps >= int(str(self._last_step.readlink())):
            self.end()

    def refuse(self, message: str) -> NoReturn:
        self.end(Failure(message, refused=True))

    def end(self, failure: Failure | None = None) -> NoReturn:
        """Write the outcome and wait to be killed. The script could catch an exception."""
        self._ending.acquire()
        partial = self.spec.outcome.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(failure or self.trace))
        partial.replace(self.spec.outcome)
        while True:
            threading.Event().wait()
