"""Progress for a terminal: one live line, with notices scrolling above it."""

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from isotrain.events import TrainingStarted
from isotrain.progress.formatting import printable
from isotrain.progress.lines import Lines


class Bar(Lines):
    """The bar is drawn while `progress` is entered as a context manager."""

    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._line = self.progress.add_task("Starting", total=None, detail="")

    def _show_activity(self, text: str, rows: str) -> None:
        self._set(printable(text), rows, 0, None)

    def _show_start(self, event: TrainingStarted) -> None:
        super()._show_start(event)
        self._set("Training", "", event.completed_steps, event.total_steps)

    def _show_step(self, step: int, total: int) -> None:
        self._set(f"Step {step}/{total}", self._averages.describe(), step, total)

    def _set(self, description: str, detail: str, done: int, total: int | None) -> None:
        if total != self.progress.tasks[0].total:
            self.progress.remove_task(self._line)
            self._line = self.progress.add_task(description, total=total, detail=detail)
        self.progress.update(self._line, description=description, completed=done, detail=detail)

    def _print(self, text: str) -> None:
        self.progress.console.out(printable(text), highlight=False)
