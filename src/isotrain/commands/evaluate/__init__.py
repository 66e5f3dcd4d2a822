"""`isotrain evaluate`: score a trained model on labelled rows, or on its run's held-out rows."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from isotrain.commands.evaluate.errors import refuse_as_destination, write_errors
from isotrain.commands.evaluate.generating import Generator
from isotrain.commands.evaluate.held_out import HeldOut, find_run
from isotrain.commands.evaluate.sources import ScoredSource
from isotrain.commands.evaluate.worker import EvaluationJob
from isotrain.commands.trained import open_data, open_inference
from isotrain.config.commands import EvaluateOptions
from isotrain.corpus.finding import is_corpus
from isotrain.data.readers.splits import HELD_OUT
from isotrain.events import Activity, Listener
from isotrain.models.source import Source
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.base import Supervision
from isotrain.workloads.text import corpora
from isotrain.workloads.text.inputs import Sources
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tokenized import shared, tokenize


def evaluate(options: EvaluateOptions, emit: Listener) -> dict[str, float]:
    run, held_out = find_run(options.model), None
    read: Callable[[Source], tuple[Task, Sources]] = partial(_given_rows, options, emit)
    if options.data is None:
        held_out = HeldOut.of(run, options)
        options, read = held_out.options, partial(held_out.open, emit)
    if options.errors is not None:
        refuse_as_destination(options.errors, options, run)
    with (
        stopping_on_signals(""),
        open_inference(options, read, emit, labelled=True) as (inference, tables),
        inference.launcher as launcher,
    ):
        model, task = inference.model_for_workers(), inference.task
        generator = Generator.of(inference, tables, options) if options.generate else None
        encode = partial(
            tokenize, task, launcher=launcher, emit=emit, training=False, decimal=options.decimal
        )
        with held_out.refusals_explained() if held_out else nullcontext():
            sources = [
                ScoredSource(name, rows, encode(rows, name=name), inference, emit)
                for name, rows in tables.items()
            ]
            if held_out:
                held_out.require_same([source.tokens for source in sources])

        emit(Activity("Evaluating"))
        tokens = {source.name: shared(source.tokens, launcher) for source in sources}
        start = inference.start_for_workers(model)
        job = EvaluationJob(model, tokens, start, returns_rows=options.errors is not None)
        metrics, evaluation = launcher.run(job, Supervision(inference.logs, emit))
        written = generator.run(sources, emit) if generator else None
        metrics |= launcher.on_leader(written.scores) if written else {}
        if evaluation is not None:
            launcher.on_leader(
                lambda: write_errors(options, task, sources, evaluation, written, run, emit)
            )
    return {"rows": sum(source.rows_used for source in sources)} | metrics


def _given_rows(options: EvaluateOptions, emit: Listener, model: Source) -> tuple[Task, Sources]:
    if is_corpus(options.data):
        options = options.model_copy(update={"task": corpora.task_name(options.task)})
        stand_in = corpora.stand_in(options.named_columns())
        task, _ = open_data(options, stand_in, emit, model, labelled=True)
        corpus = corpora.opened_for(task, options.data, options.split or HELD_OUT, "--split", emit)
        return task, {"": corpus.blocks(task.settings.max_length)}
    task, data = open_data(options, options.data, emit, model, labelled=True)
    if options.unseen_labels == "wrong":
        task.admit_unseen_labels([data.roles])
    return task, {"": data.roles}
