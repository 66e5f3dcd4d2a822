"""The training job that every worker runs. After a failure, it resumes from a checkpoint."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from isotrain.config.commands import Bookkeeping
from isotrain.config.options import flag
from isotrain.engine import resuming
from isotrain.engine.best import BestMetric
from isotrain.engine.evaluation import Evaluation, by_source, evaluate, together
from isotrain.engine.feed import Examples, Feed
from isotrain.engine.loop import Intervals, Loop
from isotrain.engine.saving import Saver
from isotrain.engine.speed import timing_passes
from isotrain.engine.step import Stepper
from isotrain.engine.step_logger import StepLogger
from isotrain.engine.utilization import Utilization
from isotrain.errors import StoppedError
from isotrain.events import Listener, Notice, TrainingStarted
from isotrain.runs.calibration import save_calibration
from isotrain.runs.checkpoints import EvaluationState
from isotrain.runs.metrics import MetricsLog, counted_unit
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.speeds import SpeedLog
from isotrain.runs.storage import Folder
from isotrain.strategies.base import Strategy
from isotrain.strategies.objective import Coupling
from isotrain.system import progress
from isotrain.system.memory import TRAINING_ADVICE, out_of_memory_explained
from isotrain.workers import group
from isotrain.workers.agreement import Facts, option_facts, require_agreement
from isotrain.workers.base import Worker
from isotrain.workers.machine import describe_device
from isotrain.workers.peak_rates import peak_rate
from isotrain.workers.sharing import require_shared
from isotrain.workloads.base import Workload
from isotrain.workloads.reference import References
from isotrain.workloads.stepping import Execution, open_stepper

LastAndBest = tuple[int, int | None]
"""The last step, which has a checkpoint, and the best step if the recipe has a `best_metric`."""


@dataclass(frozen=True)
class TrainingJob:
    folder: Folder
    record: RunRecord
    workload: Workload
    execution: Execution
    bookkeeping: Bookkeeping
    parent: Folder | None = None
    """Where the checkpoint of `record.origin` is."""

    def __call__(self, worker: Worker) -> LastAndBest:
        emit = worker.emit if worker.rank == 0 else lambda event: None
        record, workload, settings = self.record, self.workload, self.bookkeeping
        with ExitStack() as cleanup:
            cleanup.enter_context(progress.during("starting"))
            group.lift_timeout()
            cleanup.enter_context(out_of_memory_explained(TRAINING_ADVICE))
            require_agreement(self._facts)
            require_shared(self.folder, self._written_by_this_driver, "--output-dir")
            stepper = cleanup.enter_context(
                open_stepper(workload, record, self.execution, worker.device, worker.emit)
            )
            strategy, feed = stepper.strategy, stepper.feed
            held_out = self._held_out_feeds(stepper, cleanup)
            if workload.needs_reference:  # Before a checkpoint replaces the starting weights.
                references = References(
                    strategy, self.folder, record.fingerprint, emit, worker.stop_requested
                )
                feed = references.added_to(feed)
                stepper = replace(stepper, feed=feed)
                held_out = {name: references.added_to(each) for name, each in held_out.items()}

            checkpoints = record.checkpoints(self.folder)
            step, state = self._restore(strategy, emit)

            log = evaluator = best = None
            if (metric := record.recipe.best_metric) is not None:
                patience = record.recipe.early_stopping
                best = BestMetric(metric, workload.higher_is_better(metric), patience)
            if worker.rank == 0:
                log = MetricsLog(self.folder, step, step - state.evaluation_owed)
            if held_out:
                evaluator = partial(self._evaluate, stepper, held_out, worker)
            timer = cleanup.enter_context(timing_passes(strategy, feed))
            speeds = SpeedLog(self.folder, step + 1, emit)

            def report(metrics: dict[str, Any], checkpoint: str | None) -> None:
                found = group.gather(timer.speed())
                if worker.rank == 0:
                    speeds.write(found)
                worker.report(metrics, checkpoint)

            eval_steps = settings.eval_steps or feed.stream.steps_per_epoch
            devices = group.gather(describe_device(worker.device))
            seconds, stop_after = settings.save_minutes * 60, self.execution.stop_after
            loop = Loop(
                stepper,
                self._logger(stepper, log, devices, emit),
                cleanup.enter_context(Saver(strategy, checkpoints, log, settings.keep_checkpoints)),
                Intervals(eval_steps, settings.save_steps, seconds, stop_after),
                evaluator,
                best,
                worker.stop_requested,
                report,
            )
            if any(group.gather(worker.stop_requested())):
                raise StoppedError("Stopped before training began. Nothing was lost.")
            threads = torch.get_num_threads()
            hardware = "; ".join(sorted(set(devices)))
            layout = worker.world_size, threads, hardware, feed.budget.tokens, stepper.fixed_cut
            emit(TrainingStarted(step, record.total_steps, *layout, counted_unit(record.recipe)))
            step, state = loop.run(step, state)
            return step, state.best_step

    def _facts(self) -> Facts:
        """Workers that differ in their layout options would wait for each other in vain."""
        layout = {flag(name): value for name, value in asdict(self.execution).items()}
        layout |= option_facts(self.bookkeeping, {"output_dir", "report_to"})
        return {**layout, **self.workload.facts()}

    def _written_by_this_driver(self) -> bool:
        record = read_record(self.folder)
        return record is not None and record.invocation == self.record.invocation

    def _restore(self, strategy: Strategy, emit: Listener) -> tuple[int, EvaluationState]:
        """Load the run's newest checkpoint, or else the one that it is a branch of."""
        record = self.record
        if checkpoint := resuming.restore_latest(strategy, record.checkpoints(self.folder), emit):
            emit(Notice(f"Resuming after step {checkpoint.step} of {record.total_steps}."))
            return checkpoint.step, checkpoint.evaluation_state
        if record.origin and self.parent:
            resuming.restore_origin(strategy, record.origin, self.parent)
        return record.first_step - 1, EvaluationState()

    def _logger(
        self, stepper: Stepper, log: MetricsLog | None, devices: list[str], emit: Listener
    ) -> StepLogger:
        feed, origin = stepper.feed, self.record.origin
        peak = peak_rate(devices, self.record.recipe.precision)
        flops = self.workload.flops(stepper.strategy.objective.model) if peak else None
        return StepLogger(
            feed.stream,
            log,
            emit,
            steps_in_flight=int(feed.device.type == "cuda"),
            tokens_before=origin.tokens if origin else 0,
            utilization=Utilization(feed, flops, peak) if flops and peak else None,
        )

    def _held_out_feeds(self, stepper: Stepper, cleanup: ExitStack) -> dict[str | None, Feed]:
        """Each evaluation source by name. Before them, as None, the rows to calibrate on."""
        sources: dict[str | None, Examples | None]
        sources = {None: self.workload.examples("calibration_data")}
        sources.update(self.workload.evaluation_examples().items())
        window = self.record.recipe.global_batch_size if _evaluated_coupling(stepper) else None
        return {
            name: cleanup.enter_context(closing(stepper.feed.for_evaluation(examples, window)))
            for name, examples in sources.items()
            if examples is not None
        }

    def _evaluate(
        self, stepper: Stepper, feeds: dict[str | None, Feed], worker: Worker, step: int
    ) -> dict[str, float] | None:
        strategy, found = stepper.strategy, dict[str, Evaluation]()
        for name, feed in feeds.items():
            strategy.objective.eval()
            evaluation = evaluate(
                strategy.forward,
                feed,
                cancelled=worker.stop_requested,
                splits=feed.sharing.free_cut,
                coupling=_evaluated_coupling(stepper),
            )
            strategy.objective.train()
            if evaluation is None:
                return None
            if name is None:
                fitted = self.workload.calibrate(evaluation)
                if worker.rank == 0:
                    save_calibration(self.folder, self.record.fingerprint, step, fitted)
            else:
                found[name] = evaluation
        if not found:
            return {}
        scores, confusions = self.workload.metrics(together([*found.values()]))
        if confusions and worker.rank == 0:
            confusions.save(self.folder, step)
        return scores | by_source(found, lambda part: self.workload.metrics(part).scores)


def _evaluated_coupling(stepper: Stepper) -> Coupling | None:
    return stepper.coupling if stepper.coupling and stepper.coupling.evaluated else None
