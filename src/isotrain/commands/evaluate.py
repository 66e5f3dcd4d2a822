"""`isotrain evaluate`: score a trained model on labelled rows."""

from dataclasses import dataclass
from functools import partial

from isotrain.commands.trained import TrainedModel, open_inference
from isotrain.config.commands import EvaluateOptions
from isotrain.data.cache import TokenCache
from isotrain.engine import evaluation
from isotrain.engine.feed import Feed, in_windows
from isotrain.events import Activity, Listener
from isotrain.system.memory import INFERENCE_ADVICE, out_of_memory_explained
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.agreement import require_agreement
from isotrain.workers.base import SharedFolder, Supervision, Worker
from isotrain.workers.process import kernels_for
from isotrain.workloads.text.facts import describe_tokens
from isotrain.workloads.text.inputs import tokenize
from isotrain.workloads.text.workload import TextExamples, scores, task_loss


def evaluate(options: EvaluateOptions, emit: Listener) -> dict[str, float]:
    with (
        stopping_on_signals(""),
        open_inference(options, options.data, emit, labelled=True) as inference,
        inference.launcher as launcher,
    ):
        model = inference.model_for_workers()
        cache = tokenize(
            inference.task, inference.roles, launcher, emit, training=False, decimal=options.decimal
        )
        emit(Activity("Evaluating"))
        job = _EvaluationJob(model, launcher.share(cache.folder))
        metrics = launcher.run(job, Supervision(inference.logs, emit))
    return {"rows": cache.summary.rows_used} | metrics


@dataclass(frozen=True)
class _EvaluationJob:
    model: TrainedModel
    cache: SharedFolder

    def __call__(self, worker: Worker) -> dict[str, float]:
        def show_progress(done: int) -> None:
            if worker.rank == 0:
                worker.emit(Activity("Evaluating", done))

        require_agreement(lambda: {"the data": describe_tokens(self.cache.local_path())})
        task, device = self.model.task, worker.device
        examples = TextExamples(task, TokenCache(self.cache.local_path()), "eval_data")
        feed = Feed(examples, in_windows(examples), 0, self.model.budget, device)
        with out_of_memory_explained(INFERENCE_ADVICE), kernels_for(self.model.precision):
            model = self.model.load(device, fast=True)
            forward = partial(task_loss, task, model)
            result = evaluation.evaluate(forward, feed, on_progress=show_progress, splits=True)
        assert result is not None
        return scores(task, result)
