"""The job that every worker runs for `isotrain replay`. It only reads the run folder."""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from isotrain.commands.replay.recorded import layout_at
from isotrain.config.options import flag
from isotrain.engine import resuming
from isotrain.engine.order import Indices
from isotrain.engine.plan import Budget, PlannedPass
from isotrain.engine.step import Stepper, StepResult, StopSaveRequest
from isotrain.errors import counted
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.checkpoints import Checkpoints
from isotrain.runs.record import LayoutUse, RunRecord, library_versions
from isotrain.runs.storage import Folder
from isotrain.strategies.objective import LossOutput
from isotrain.system import progress
from isotrain.system.memory import TRAINING_ADVICE, out_of_memory_explained
from isotrain.workers import group
from isotrain.workers.agreement import Facts, require_agreement
from isotrain.workers.base import Worker
from isotrain.workers.machine import describe_device
from isotrain.workloads.base import Workload
from isotrain.workloads.reference import References
from isotrain.workloads.stepping import Execution, open_stepper


@dataclass(frozen=True)
class Replayed:
    steps: list[StepResult]
    """Every step that was taken. One that is not finite is the last."""
    examples: Indices
    """The rows of the last step."""
    row_losses: dict[int, float]
    """Each row's summed loss, by its position in `examples`."""
    device: str
    hardware: str
    threads: int
    versions: dict[str, str]
    fixed_cut: str | None
    keys_dropout: bool


@dataclass(frozen=True)
class ReplayJob:
    folder: Folder
    record: RunRecord
    workload: Workload
    execution: Execution
    step: int
    parent: Folder | None = None
    """Where the checkpoint of `record.origin` is."""

    def __call__(self, worker: Worker) -> Replayed:
        emit = worker.emit if worker.rank == 0 else lambda event: None
        with ExitStack() as cleanup:
            cleanup.enter_context(progress.during("starting"))
            group.lift_timeout()
            cleanup.enter_context(out_of_memory_explained(TRAINING_ADVICE))
            require_agreement(self._facts)
            stepper = cleanup.enter_context(
                open_stepper(self.workload, self.record, self.execution, worker.device, emit)
            )
            if self.workload.needs_reference:
                references = References(
                    stepper.strategy, self.folder, self.record.fingerprint, emit, stores=False
                )
                stepper = replace(stepper, feed=references.added_to(stepper.feed))
            steps, rows_done = [], 0
            for step in range(self._restore(stepper, emit) + 1, self.step + 1):
                emit(Activity(f"Replaying step {step:,} of {self.step:,}", rows_done))
                result, passes = self._take(stepper, step)
                steps.append(result)
                examples = stepper.feed.stream.draw(step).rows
                rows_done += len(examples)
                if not is_finite(result):
                    break
            own = {
                place: loss
                for places, losses in passes
                for place, loss in zip(places.tolist(), losses.tolist(), strict=True)
            }
            return Replayed(
                steps,
                examples,
                {place: loss for share in group.gather(own) for place, loss in share.items()},
                worker.device.type,
                "; ".join(sorted(set(group.gather(describe_device(worker.device))))),
                torch.get_num_threads(),
                library_versions(),
                stepper.fixed_cut,
                stepper.keys_dropout,
            )

    def _facts(self) -> Facts:
        options = asdict(self.execution) | {"step": self.step}
        facts = {flag(name): value for name, value in options.items()}
        return {**facts, "the run": self.record.fingerprint, **self.workload.facts()}

    def _restore(self, stepper: Stepper, emit: Listener) -> int:
        """Load the newest usable checkpoint before the step. Returns its step, or 0."""
        kept = self.record.checkpoints(self.folder)
        earlier = _Earlier(kept.folder, kept.recipe_fingerprint, before=self.step)
        checkpoint = resuming.restore_latest(stepper.strategy, earlier, emit)
        start, origin = 0, "the starting weights, as no earlier checkpoint is left"
        if checkpoint:
            start, origin = checkpoint.step, f"the checkpoint of step {checkpoint.step:,}"
        elif self.record.origin and self.parent:
            resuming.restore_origin(stepper.strategy, self.record.origin, self.parent)
            start, origin = self.record.origin.step, "the checkpoint that the branch starts from"
        elif self.step == 1:
            origin = "the starting weights"
        emit(Notice(f"Taking {counted(self.step - start, 'step')} from {origin}."))
        return start

    def _take(self, stepper: Stepper, step: int) -> tuple[StepResult, list[tuple[Indices, Tensor]]]:
        """Also returns the positions and the losses of the rows in this worker's passes."""
        passes = []

        def keep(planned: PlannedPass, output: LossOutput) -> None:
            if output.row_losses is not None:
                passes.append((planned.places, output.row_losses))

        feed, layout = stepper.feed, layout_at(self.record, step)
        if stepper.fixed_cut and self.record.fixed_cut and layout and layout.micro_batch_tokens:
            # A resume may have changed the cut, and the recipe holds only the latest.
            feed.budget = budget_of(self.record, layout)
        with progress.during("training"):
            return replace(stepper, on_pass=keep).take(step, StopSaveRequest()).wait(), passes


@dataclass(frozen=True, kw_only=True)
class _Earlier(Checkpoints):
    before: int

    def steps(self) -> list[int]:
        return [step for step in super().steps() if step < self.before]


def budget_of(record: RunRecord, layout: LayoutUse) -> Budget:
    """The cut of one start. Older starts record neither their version nor their fewest pieces."""
    source = layout if layout.numerics_version else record.recipe
    tokens = layout.micro_batch_tokens or record.recipe.micro_batch_limit
    return Budget(tokens, source.min_micro_batches)


def is_finite(result: StepResult) -> bool:
    return math.isfinite(result.loss) and math.isfinite(result.grad_norm)
