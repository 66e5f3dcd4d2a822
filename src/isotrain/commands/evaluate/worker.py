"""The job that every worker runs for `isotrain evaluate`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from isotrain.commands.trained import TrainedModel
from isotrain.engine.evaluation import Evaluation, by_source, evaluate, together
from isotrain.engine.feed import Feed, in_windows
from isotrain.events import Activity, Listener
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.system.memory import INFERENCE_ADVICE, out_of_memory_explained
from isotrain.workers.agreement import require_agreement
from isotrain.workers.base import Worker
from isotrain.workers.process import free_memory, kernels_for
from isotrain.workloads.reference import WithReference, compute_reference
from isotrain.workloads.text.tokenized import SharedTokens, title_of
from isotrain.workloads.text.workload import evaluation_examples, scores, task_loss


@dataclass(frozen=True)
class EvaluationJob:
    model: TrainedModel
    sources: dict[str, SharedTokens]
    start: TrainedModel | None
    """The model that training started from, if the scores need it. It runs first, and is freed."""
    returns_rows: bool
    """Whether to return the outputs for all rows too, which may be large."""

    def __call__(self, worker: Worker) -> tuple[dict[str, float], Evaluation | None]:
        emit: Listener = worker.emit if worker.rank == 0 else lambda event: None
        require_agreement(
            lambda: {title_of("the data", n): each.describe() for n, each in self.sources.items()}
        )
        task, device = self.model.task, worker.device
        feeds = {
            name: Feed(examples, in_windows(examples), 0, self.model.budget, device)
            for name, examples in evaluation_examples(task, self.sources).items()
        }
        found: dict[str, Evaluation] = {}

        def show_progress(done: int) -> None:
            emit(Activity("Evaluating", done + sum(len(each.rows) for each in found.values())))

        with out_of_memory_explained(INFERENCE_ADVICE), kernels_for(self.model.precision):
            if self.start is not None:
                feeds = _with_references(feeds, _loaded(self.start, worker), emit)
                free_memory(device)
            forward = _loaded(self.model, worker)
            for name, feed in feeds.items():
                result = evaluate(forward, feed, on_progress=show_progress, splits=True)
                assert result is not None
                found[name] = result
        whole = together([*found.values()])
        metrics = scores(task, whole) | by_source(found, partial(scores, task))
        return metrics, whole if self.returns_rows else None


Forward = Callable[[Any, PassInfo], LossOutput]


def _with_references(feeds: dict[str, Feed], start: Forward, emit: Listener) -> dict[str, Feed]:
    values = {name: compute_reference(start, feed, emit) for name, feed in feeds.items()}
    return {
        name: replace(feed, examples=WithReference(feed.examples, values[name]))
        for name, feed in feeds.items()
    }


def _loaded(model: TrainedModel, worker: Worker) -> Forward:
    return partial(task_loss, model.task, model.load(worker.device, fast=True))
