"""Where the script has got to: what the hooks share, and when epochs and the pass are cut short."""

import os
import pickle
import threading
from contextlib import suppress
from typing import NoReturn

from isotrain.checks.audit.observations import (
    ENOUGH_STEPS,
    MOST_STEPS,
    PROBE_STEPS,
    STEPS_PER_EPOCH,
    Assignment,
    Epoch,
    Failure,
    Step,
    Trace,
)
from isotrain.checks.audit.observing.generators import DrawMeter, global_generators


class Progress:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.trace = Trace()
        self.step = Step()
        self.reading: Epoch | None = None
        """The loop over a loader that was last asked for a batch."""
        self.has_cut_an_epoch = False
        self.loop_draws = DrawMeter(global_generators())
        self._epoch_starts: dict[int, int] = {}
        self._last_step = assignment.folder / "last-step"
        self._ending = threading.Lock()

    @property
    def probing(self) -> bool:
        return len(self.trace.steps) < PROBE_STEPS

    def note_training(self) -> None:
        """The batch that was read last is being trained on."""
        if self.reading is not None and self.reading.number not in self._epoch_starts:
            self._epoch_starts[self.reading.number] = len(self.trace.steps)
            self.trace.epochs.append(self.reading)

    def feeds_training(self, epoch: Epoch) -> bool:
        return epoch.number in self._epoch_starts

    def feeds_evaluation(self, epoch: Epoch) -> bool:
        evaluated = any(each.epoch is epoch for each in self.trace.evaluations)
        return evaluated and not self.feeds_training(epoch)

    def has_had_its_steps(self, epoch: Epoch) -> bool:
        """Later epochs get one step, so that an evaluation at the script's end comes soon."""
        if not self.feeds_training(epoch):
            return False
        early = epoch.number in list(self._epoch_starts)[:2]
        taken = len(self.trace.steps) - self._epoch_starts[epoch.number]
        return taken >= (STEPS_PER_EPOCH if early else 1)

    def close_step(self) -> None:
        self.trace.steps.append(self.step)
        self.step = Step()
        steps = len(self.trace.steps)
        if steps >= (PROBE_STEPS if self.assignment.replay else MOST_STEPS):
            self.end()
        # Perhaps only one worker evaluates. The others can't end the next step without it, so
        # they are sure to see its note by then.
        seen_all = self.trace.evaluations and len(self.trace.epochs) > 1
        if seen_all and steps >= ENOUGH_STEPS - 1:
            with suppress(FileExistsError):
                self._last_step.symlink_to(str(steps + 1))
        if self._last_step.is_symlink() and steps >= int(str(self._last_step.readlink())):
            self.end()

    def refuse(self, message: str) -> NoReturn:
        self.end(Failure(message, refused=True))

    def end(self, failure: Failure | None = None) -> NoReturn:
        """Hand in the outcome and wait to be killed. An exception could be caught by the script."""
        self._ending.acquire()
        partial = self.assignment.outcome.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(failure or self.trace))
        partial.replace(self.assignment.outcome)
        while True:
            threading.Event().wait()
