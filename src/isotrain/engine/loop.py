"""The training loop: step, log, evaluate, save."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from isotrain.engine.best import BestMetric
from isotrain.engine.saving import Saver
from isotrain.engine.step import Stepper, StopSaveRequest
from isotrain.engine.step_logger import StepLogger
from isotrain.errors import StoppedError
from isotrain.runs.checkpoints import EvaluationState
from isotrain.system import progress


@dataclass(frozen=True)
class Intervals:
    eval_steps: int
    save_steps: int | None
    save_seconds: float
    stop_after: int | None = None
    """Save and stop at the first evaluation at or after this step."""


@dataclass(frozen=True)
class Loop:
    stepper: Stepper
    logger: StepLogger
    saver: Saver
    intervals: Intervals
    evaluate: Callable[[int], dict[str, float] | None] | None
    """It returns None if a stop request interrupted it, and nothing if it only calibrated."""
    best_metric: BestMetric | None
    stop_requested: Callable[[], bool]
    report: Callable[[dict[str, Any], str | None], None]

    def run(self, step: int, state: EvaluationState) -> tuple[int, EvaluationState]:
        """Train from `step` + 1 to the end. Returns the last step, which has a checkpoint."""
        if state.evaluation_owed:
            state = self._after_step(step, state, StopSaveRequest(save=True))
        while not self._is_last(step, state):
            step += 1
            overdue = time.monotonic() - self.saver.saved_at >= self.intervals.save_seconds
            request = StopSaveRequest(stop=self.stop_requested(), save=overdue)
            with progress.during("training"):
                request = self.logger.add(self.stepper.take(step, request))
            with progress.during("saving"):
                state = self._after_step(step, state, request)
        self.saver.wait()
        self.report(self.logger.latest, self.saver.newest)
        return step, state

    def _after_step(
        self, step: int, state: EvaluationState, request: StopSaveRequest
    ) -> EvaluationState:
        """Evaluate, save and stop, if each is due. All workers make the same decisions."""
        stop, overdue, evaluated = request.stop, request.save, False
        if self.evaluate and (step % self.intervals.eval_steps == 0 or self._is_last(step, state)):
            # On a GPU, this step's requests arrive only with a flush.
            stop, overdue = map(max, request, self.logger.flush())
            with progress.during("evaluating"):
                metrics = self.evaluate(step)
            state = replace(state, evaluation_owed=metrics is None)
            if metrics is None:
                stop = True
            elif metrics:
                evaluated = True
                stop |= step >= (self.intervals.stop_after or math.inf)
                self.logger.add_evaluation(step, metrics)
                if self.best_metric:
                    state = self.best_metric.update(state, step, metrics)

        last = self._is_last(step, state) and not state.evaluation_owed
        periodic = self.intervals.save_steps and step % self.intervals.save_steps == 0
        save = last or stop or periodic or overdue or state.best_step == step
        if save:
            stop |= self.logger.flush().stop
            self.saver.save(step, state, final=last or stop)
        self.saver.raise_if_failed()
        if stop and not last:
            self.saver.wait()
            raise StoppedError(
                f"Stopped after step {step}, which is saved. Run the same command again to resume."
            )
        if (save or evaluated) and not last:
            self.report(self.logger.latest, self.saver.newest)
        return state

    def _is_last(self, step: int, state: EvaluationState) -> bool:
        stopped_early = self.best_metric is not None and self.best_metric.should_stop(state)
        return stopped_early or step >= self.stepper.schedule.total_steps
