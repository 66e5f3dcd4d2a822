"""The two halves of a workload: the driver prepares it, and every worker gets a copy to train."""

from contextlib import ExitStack
from typing import Literal, NamedTuple, Protocol

from torch import nn

from isotrain.config.resolved import ResolvedRecipe
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.feed import Examples
from isotrain.events import Listener
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.confusions import Confusions
from isotrain.runs.record import RunRecord
from isotrain.runs.storage import Folder
from isotrain.strategies.objective import Loss
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers.launchers.base import Launcher

Split = Literal["train_data", "eval_data"]


class Built(NamedTuple):
    model: nn.Module
    loss: Loss
    packed: bool = False
    """See `Objective.packed`."""


class Metrics(NamedTuple):
    scores: dict[str, float]
    confusions: Confusions | None = None


class Workload(Protocol):
    """It is pickled and sent to every worker, so it holds neither weights nor open files."""

    @property
    def loader_processes(self) -> int: ...

    def examples(self, split: Split) -> Examples | None:
        """Open the rows of a split. None means that the run has no evaluation."""

    def build(self, emit: Listener) -> Built:
        """Make the model. The global generators are seeded, so all workers make the same one."""

    def update_rule(self, recipe: ResolvedRecipe) -> UpdateRule: ...

    def metrics(self, evaluation: Evaluation) -> Metrics: ...

    def higher_is_better(self, metric: str) -> bool: ...


class Preparation(Protocol):
    """The driver's half. Its constructor makes the checks that can come before a cluster starts."""

    def read_data(self, launcher: Launcher, cleanup: ExitStack) -> RunRecord:
        """Get the data ready for the workers, and return the record of the run that is wanted."""

    def describe_data(self) -> str: ...

    def workload(self, launcher: Launcher) -> Workload: ...

    def write_files(self, run: Folder) -> None:
        """Add whatever the run folder needs besides its record, before training starts."""

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        """Write a checkpoint as the run's model."""
