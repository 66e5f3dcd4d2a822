"""The workers' half of training. Run again after any failure, it goes on where it was."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from isotrain.engine import resuming
from isotrain.engine.best import Selection
from isotrain.engine.evaluation import evaluate
from isotrain.engine.feed import Feed
from isotrain.engine.journal import Journal
from isotrain.engine.loop import Cadence, Loop
from isotrain.engine.order import RowOrder
from isotrain.engine.plan import cut
from isotrain.engine.saving import Saver
from isotrain.engine.schedule import Schedule
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.engine.step import Stepper
from isotrain.errors import InputError, IsotrainError, StoppedError
from isotrain.events import Activity, Listener, Notice, TrainingStarted
from isotrain.models.fast import packer_of
from isotrain.runs.checkpoints import EvaluationState
from isotrain.runs.confusions import Confusions
from isotrain.runs.metrics import MetricsLog
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.storage import PARTIAL, Folder
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Objective, Setup, Strategy
from isotrain.system.memory import TRAINING_ADVICE, out_of_memory_explained
from isotrain.workers import group
from isotrain.workers.launchers.base import Worker
from isotrain.workers.launchers.machine import describe_device
from isotrain.workloads.text.workload import TextWorkload, Workload

_STEPS_SAMPLED_FOR_IDLING = 8


@dataclass(frozen=True)
class TrainingJob:
    folder: Folder
    record: RunRecord
    workload: Workload
    strategy: str
    eval_steps: int | None
    save_steps: int | None
    save_seconds: float
    keep_checkpoints: int

    def __call__(self, worker: Worker) -> tuple[int, EvaluationState]:
        """Returns the last step, which has a checkpoint, and which one was the best."""
        emit = worker.emit if worker.rank == 0 else lambda event: None
        with ExitStack() as cleanup:
            cleanup.enter_context(generators_restored())
            cleanup.enter_context(out_of_memory_explained(TRAINING_ADVICE))
            cleanup.enter_context(torch.enable_grad())
            self._check_storage(worker)
            recipe = self.record.recipe
            feed = self.workload.feed(self.workload.train_examples(), recipe, worker.device)
            cleanup.callback(feed.close)
            order = RowOrder(len(feed.examples), recipe["global_batch_size"], recipe["seed"])
            _warn_of_idle_workers(feed, order, emit)

            emit(Activity("Loading the model"))
            strategy = self._start_strategy(feed, emit)
            cleanup.callback(strategy.close)
            if packer_of(strategy.objective.model):
                feed = replace(feed, packed=True, joins=strategy.may_join)
            checkpoints = self.record.checkpoints(self.folder)
            step, standing = 0, EvaluationState()
            if checkpoint := resuming.newest_whole(checkpoints, emit):
                resuming.restore(strategy, checkpoint)
                step, standing = checkpoint.step, checkpoint.standing
                emit(Notice(f"Resuming after step {step} of {self.record.total_steps}."))

            log = None
            if worker.rank == 0:
                log = MetricsLog(self.folder, step, step - standing.evaluation_owed)
            schedule = Schedule(
                recipe["lr_scheduler"],
                recipe["learning_rate"],
                recipe["warmup_steps"],
                self.record.total_steps,
            )
            eval_steps = self.eval_steps or order.steps_per_epoch
            loop = Loop(
                Stepper(strategy, feed, order, schedule),
                Journal(order, log, emit, steps_in_flight=int(worker.device.type == "cuda")),
                cleanup.enter_context(Saver(strategy, checkpoints, log, self.keep_checkpoints)),
                Cadence(eval_steps, self.save_steps, self.save_seconds),
                self._evaluator(strategy, worker, cleanup),
                self._selection(),
                worker.stop_requested,
                worker.report,
            )
            if any(group.gather(worker.stop_requested())):
                raise StoppedError("Stopped before training began. Nothing was lost.")
            threads = torch.get_num_threads()
            hardware = "; ".join(sorted(set(group.gather(describe_device(worker.device)))))
            emit(TrainingStarted(step, schedule.total_steps, worker.world_size, threads, hardware))
            return loop.run(step, standing)

    def _check_storage(self, worker: Worker) -> None:
        """Find out now, and not at the first save, that a node has another view of the folder."""
        problem = None
        try:
            seen = read_record(self.folder)
            if seen is None or seen.invocation != self.record.invocation:
                problem = "doesn't see the files that the driver wrote there"
            else:
                probe = f"{PARTIAL}probe-{worker.rank}"
                self.folder.write(probe, b"")
                self.folder.remove(probe)
        except IsotrainError as error:
            problem = f"can't use it ({error})"
        for rank, (node, found) in enumerate(group.gather((socket.gethostname(), problem))):
            if found:
                raise InputError(
                    f"Every worker must share {self.folder}, but worker {rank} on node {node} "
                    f"{found}. Give --output-dir a folder that all nodes mount, or a URL such as "
                    "s3://bucket/run with credentials on every node."
                )

    def _start_strategy(self, feed: Feed, emit: Listener) -> Strategy:
        recipe = self.record.recipe
        autocast = torch.bfloat16 if recipe["precision"] == "bf16" else None

        def build() -> Objective:
            seed_everything(recipe["seed"], "weights")
            model = self.workload.build(emit)
            _warn_of_running_statistics(model, emit)
            return Objective(model, self.workload.loss, autocast).train()

        rule = self.workload.update_rule(recipe)
        setup = Setup(build, rule, feed.device, autocast or torch.float32)
        return strategy_class(self.strategy, exact=recipe.get("exact", False))(setup)

    def _evaluator(
        self, strategy: Strategy, worker: Worker, cleanup: ExitStack
    ) -> Callable[[int], dict[str, float] | None] | None:
        examples = self.workload.eval_examples()
        if examples is None:
            return None
        feed = self.workload.feed(examples, self.record.recipe, worker.device)
        cleanup.callback(feed.close)
        return partial(self._evaluate, strategy, feed, worker)

    def _evaluate(
        self, strategy: Strategy, feed: Feed, worker: Worker, step: int
    ) -> dict[str, float] | None:
        strategy.objective.eval()
        evaluation = evaluate(
            strategy.forward, feed, lockstep=strategy.lockstep, cancelled=worker.stop_requested
        )
        strategy.objective.train()
        if evaluation and worker.rank == 0 and isinstance(self.workload, TextWorkload):
            counts = self.workload.task.confusions(evaluation.observations)
            if counts:
                Confusions(counts=counts).save(self.folder, step)
        return self.workload.measure(evaluation) if evaluation else None

    def _selection(self) -> Selection | None:
        recipe: dict[str, Any] = self.record.recipe
        if (metric := recipe["best_metric"]) is None:
            return None
        return Selection(metric, self.workload.higher_is_better(metric), recipe["early_stopping"])


def _warn_of_idle_workers(feed: Feed, order: RowOrder, emit: Listener) -> None:
    workers = group.world_size()
    full_steps = max(1, order.rows // order.global_batch_size)
    steps = map(order.rows_of, range(1, min(full_steps, _STEPS_SAMPLED_FOR_IDLING) + 1))
    fewest = min(len(cut(rows, feed.examples.lengths(rows), feed.budget)) for rows in steps)
    if fewest < workers:
        too_small = order.global_batch_size < workers
        setting = "--global-batch-size and " * too_small + "--min-micro-batches"
        emit(
            Notice(
                f"Steps have as few as {fewest} micro-batches, so {workers - fewest} of "
                f"{workers} workers will idle. Raise {setting} to {workers} to use them all."
            )
        )


def _warn_of_running_statistics(model: nn.Module, emit: Listener) -> None:
    names = [n for n, m in model.named_modules() if getattr(m, "track_running_stats", False)]
    if names:
        emit(
            Notice(
                f"{names[0]}{f' and {len(names) - 1} more layers' if names[1:] else ''}: running "
                "statistics come from the first worker's micro-batches, so they, and evaluation "
                "with them, depend on the worker count. The trained weights don't."
            )
        )
