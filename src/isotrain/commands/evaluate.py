"""`isotrain evaluate`: score a trained model on labelled rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from isotrain.commands.trained import TrainedModel, open_inference
from isotrain.config.commands import EvaluateOptions
from isotrain.corpus.blocks import Blocks
from isotrain.corpus.finding import is_corpus
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.table import Table
from isotrain.engine import evaluation
from isotrain.engine.feed import Feed, in_windows
from isotrain.events import Activity, Listener
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.system.memory import INFERENCE_ADVICE, out_of_memory_explained
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.agreement import require_agreement
from isotrain.workers.base import Supervision, Worker
from isotrain.workers.process import free_memory, kernels_for
from isotrain.workloads.reference import WithReference, compute_reference
from isotrain.workloads.text import corpora
from isotrain.workloads.text.examples import TextExamples
from isotrain.workloads.text.tokenized import SharedTokens, shared, tokenize
from isotrain.workloads.text.workload import scores, task_loss


def evaluate(options: EvaluateOptions, emit: Listener) -> dict[str, float]:
    data, in_tokens = options.data, is_corpus(options.data)
    if in_tokens:
        data = corpora.stand_in(options.named_columns())
        options = options.model_copy(update={"task": corpora.task_name(options.task)})
    with (
        stopping_on_signals(""),
        open_inference(options, data, emit, labelled=True) as inference,
        inference.launcher as launcher,
    ):
        model, task = inference.model_for_workers(), inference.task
        rows: Table | Blocks = inference.roles
        if in_tokens:
            split = options.split or HELD_OUT
            corpus = corpora.opened_for(task, options.data, split, "--split", emit)
            rows = corpus.blocks(task.settings.max_length)
        tokens = tokenize(task, rows, launcher, emit, training=False, decimal=options.decimal)
        emit(Activity("Evaluating"))
        job = _EvaluationJob(model, shared(tokens, launcher), inference.start_for_workers(model))
        metrics = launcher.run(job, Supervision(inference.logs, emit))
    return {"rows": len(tokens) if in_tokens else tokens.summary.rows_used} | metrics


@dataclass(frozen=True)
class _EvaluationJob:
    model: TrainedModel
    tokens: SharedTokens
    start: TrainedModel | None
    """The model that training started from, if the scores need it. It runs first, and is freed."""

    def __call__(self, worker: Worker) -> dict[str, float]:
        def show_progress(done: int) -> None:
            if worker.rank == 0:
                worker.emit(Activity("Evaluating", done))

        require_agreement(lambda: {"the data": self.tokens.describe()})
        task, device = self.model.task, worker.device
        examples = TextExamples.of(task, [self.tokens], "eval_data")
        feed = Feed(examples, in_windows(examples), 0, self.model.budget, device)
        with out_of_memory_explained(INFERENCE_ADVICE), kernels_for(self.model.precision):
            if self.start is not None:
                emit = worker.emit if worker.rank == 0 else lambda event: None
                values = compute_reference(_loaded(self.start, worker), feed, emit)
                feed = replace(feed, examples=WithReference(examples, values))
                free_memory(device)
            forward = _loaded(self.model, worker)
            result = evaluation.evaluate(forward, feed, on_progress=show_progress, splits=True)
        assert result is not None
        return scores(task, result)


def _loaded(model: TrainedModel, worker: Worker) -> Callable[[Any, PassInfo], LossOutput]:
    return partial(task_loss, model.task, model.load(worker.device, fast=True))
