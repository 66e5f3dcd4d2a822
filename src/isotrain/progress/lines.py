"""Progress for a pipe or a log: few lines, and no control codes."""

import sys
import time

from isotrain.errors import counted
from isotrain.events import (
    Activity,
    Evaluated,
    Event,
    Notice,
    StepFinished,
    TrainingStarted,
    TrialEvent,
)
from isotrain.progress.formatting import StepAverages, describe_metrics, printable

_LINES_PER_RUN = 10
_MAX_SECONDS_BETWEEN_STEP_LINES = 600
_SECONDS_BETWEEN_ACTIVITY_LINES = 30


class Lines:
    def __init__(self) -> None:
        self._averages = StepAverages(0, 1)
        self._printed_at = time.monotonic()

    def show(self, event: Event) -> None:
        match event:
            case Notice(text):
                self._print(text)
            case Activity(text, done):
                self._show_activity(text, f"{done:,} rows" if done else "")
            case TrainingStarted():
                self._show_start(event)
            case StepFinished(record):
                self._averages.add(record)
                self._show_step(record["step"], self._averages.total_steps)
            case Evaluated():
                self._print(_evaluation(event))
            case TrialEvent(trial, Notice(text)):
                self._print(f"{trial}: {text}")
            case TrialEvent(trial, Evaluated() as evaluated):
                self._print(f"{trial}: {_evaluation(evaluated)}")

    def _show_activity(self, text: str, rows: str) -> None:
        if rows and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_ACTIVITY_LINES:
            self._print(f"{text}: {rows}")

    def _show_start(self, event: TrainingStarted) -> None:
        self._averages = StepAverages(event.completed_steps, event.total_steps, event.unit)
        threads = counted(event.threads_per_worker, "thread") + " each" * (event.workers > 1)
        self._print(f"Training on {counted(event.workers, 'worker')} with {threads}.")

    def _show_step(self, step: int, total: int) -> None:
        # Tenths are of the steps that this start takes, which for a branch may be few of the total.
        done, steps = (each - self._averages.completed_steps for each in (step, total))
        new_tenth = done * _LINES_PER_RUN // steps > (done - 1) * _LINES_PER_RUN // steps
        if new_tenth or time.monotonic() - self._printed_at > _MAX_SECONDS_BETWEEN_STEP_LINES:
            self._print(f"Step {step}/{total}: {self._averages.describe()}")

    def _print(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)
        self._printed_at = time.monotonic()


def _evaluation(event: Evaluated) -> str:
    return f"Evaluation at step {event.step}: {describe_metrics(event.metrics)}"
