"""The interfaces of a workload. The driver runs a `Preparation`, and workers get its `Workload`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import nn

from isotrain.config.resolved import ResolvedRecipe
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.feed import Examples
from isotrain.engine.utilization import ModelFlops
from isotrain.events import Listener
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.confusions import Confusions
from isotrain.runs.record import RunRecord
from isotrain.runs.saved import SavedStep
from isotrain.runs.storage import Folder
from isotrain.strategies.base import Strategy
from isotrain.strategies.objective import Coupling, Loss
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers.agreement import Facts
from isotrain.workers.base import Launcher

Split = Literal["train_data", "eval_data", "calibration_data"]


class ModelAndLoss(NamedTuple):
    model: nn.Module
    loss: Loss
    packed: bool = False
    """See `Objective.packed`."""


class Traits(NamedTuple):
    """What a workload found out about its model, on the device."""

    packed: bool = False
    """See `Objective.packed`."""
    rows_interact: str | None = None
    """Why a row's result depends on the other rows in its pass, if it does."""
    fitting_tokens: int | None = None
    """The most tokens that this worker's memory has room for in a pass."""
    coupling: Coupling | None = None


class Metrics(NamedTuple):
    scores: dict[str, float]
    confusions: Confusions | None = None


class Workload(Protocol):
    """A model with its data and loss. Workers get it pickled, so it holds no weights or files."""

    @property
    def loader_processes(self) -> int: ...

    @property
    def needs_reference(self) -> bool:
        """See `workloads.reference`."""

    def examples(self, split: Split) -> Examples | None:
        """Open the rows of a split. None means that the run has no such rows."""

    def evaluation_examples(self) -> Mapping[str, Examples]:
        """Each source of evaluation rows, by its name. One that has none is under ""."""

    def facts(self) -> Facts:
        """The recipe, data and model that this worker holds. They must be the same on all."""

    def build(self, emit: Listener) -> ModelAndLoss:
        """Make the model. The global generators are seeded, so all workers make the same one."""

    def examine(
        self, strategy: Strategy, strategy_name: str, device: torch.device, emit: Listener
    ) -> Traits:
        """All workers call this together, before step 1. It must leave the weights as they are."""

    def flops(self, model: nn.Module) -> ModelFlops | None:
        """What training the built model costs, if that can be counted."""

    def update_rule(self, recipe: ResolvedRecipe) -> UpdateRule: ...

    def calibrate(self, evaluation: Evaluation) -> dict[str, Any]:
        """Fit settings on "calibration_data", for `metrics` and for this step's export."""

    def metrics(self, evaluation: Evaluation) -> Metrics: ...

    def higher_is_better(self, metric: str) -> bool: ...


class Preparation(Protocol):
    """Makes a workload on the driver. Its constructor runs the checks that need no cluster."""

    def read_data(self, launcher: Launcher, cleanup: ExitStack) -> RunRecord:
        """Prepare the data for the workers, and return the record of the run that was asked for."""

    def check_branch(self, parent: SavedStep) -> None:
        """Refuse what would change the meaning of the parent's weights, and is not in a record."""

    def describe_data(self) -> str: ...

    def workload(self, launcher: Launcher) -> Workload: ...

    def write_files(self, run: Folder) -> None:
        """Add whatever the run folder needs besides its record, before training starts."""

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        """Write a checkpoint as the run's model."""
