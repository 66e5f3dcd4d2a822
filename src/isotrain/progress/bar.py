"""Progress for a terminal: one live line, with notices scrolling above it."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from isotrain.events import Activity, Evaluated, Event, Notice, StepFinished, TrainingStarted
from isotrain.progress.wording import Pace, describe_evaluation, describe_start, printable


class Bar:
    def __init__(self) -> None:
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._line = self._progress.add_task("Starting", total=None, detail="")
        self._pace = Pace(1)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def show(self, event: Event) -> None:
        match event:
            case Notice(text):
                self._print(text)
            case Activity(text, done):
                self._set(printable(text), f"{done:,} rows" if done else "", 0, None)
            case TrainingStarted():
                self._pace = Pace(event.total_steps)
                self._print(describe_start(event))
                self._set("Training", "", event.completed_steps, event.total_steps)
            case StepFinished(record):
                self._pace.add(record)
                step, total = record["step"], self._pace.total_steps
                self._set(f"Step {step}/{total}", self._pace.describe(), step, total)
            case Evaluated():
                self._print(describe_evaluation(event))

    def _set(self, description: str, detail: str, done: int, total: int | None) -> None:
        if total != self._progress.tasks[0].total:
            self._progress.remove_task(self._line)
            self._line = self._progress.add_task(description, total=total, detail=detail)
        self._progress.update(self._line, description=description, completed=done, detail=detail)

    def _print(self, text: str) -> None:
        self._progress.console.out(printable(text), highlight=False)
