"""Progress for a pipe or a log: few lines, and no control codes."""

import sys
import time

from isotrain.events import Activity, Evaluated, Event, Notice, StepFinished, TrainingStarted
from isotrain.progress.wording import Pace, describe_evaluation, describe_start, printable

_LINES_PER_RUN = 10
_LONGEST_STEP_SILENCE = 600
_LONGEST_ACTIVITY_SILENCE = 30


class Lines:
    def __init__(self) -> None:
        self._pace = Pace(1)
        self._printed_at = time.monotonic()

    def show(self, event: Event) -> None:
        silence = time.monotonic() - self._printed_at
        match event:
            case Notice(text):
                self._print(text)
            case Activity(text, done) if silence > _LONGEST_ACTIVITY_SILENCE and done:
                self._print(f"{text}: {done:,} rows")
            case TrainingStarted():
                self._pace = Pace(event.total_steps)
                self._print(describe_start(event))
            case StepFinished(record):
                self._pace.add(record)
                step, total = record["step"], self._pace.total_steps
                new_tenth = step * _LINES_PER_RUN // total > (step - 1) * _LINES_PER_RUN // total
                if new_tenth or silence > _LONGEST_STEP_SILENCE:
                    self._print(f"Step {step}/{total}: {self._pace.describe()}")
            case Evaluated():
                self._print(describe_evaluation(event))

    def _print(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)
        self._printed_at = time.monotonic()
