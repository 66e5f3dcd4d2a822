"""`isotrain predict`: stream rows through the workers, and write the results in input order."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import torch

from isotrain.commands.batch_sizes import CHUNK_ROWS
from isotrain.commands.saved_answers import SavedAnswers, saved_answers
from isotrain.commands.trained import Data, Inference, TrainedModel, open_data, open_inference
from isotrain.config.commands import Generation, PredictOptions
from isotrain.data.cache import Tally
from isotrain.data.collectors import Collector
from isotrain.data.table import Rows, Table
from isotrain.data.writers import check_destination, open_writer, unused_names
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.storage import Folder
from isotrain.system.memory import INFERENCE_ADVICE, out_of_memory_explained
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.process import kernels_for
from isotrain.workloads.text.tasks.predicting import Answers, Chunk, PredictingTask, Predictor


def predict(options: PredictOptions, emit: Listener) -> Any:
    """Return the output's path. Without one, return the rows in the input's type of container."""
    if options.overlong == "drop":
        raise InputError("predict never drops rows, so --overlong must be truncate or error.")
    if options.output is not None:
        check_destination(options.output)
    data = options.data
    if options.text is not None:
        pair = {} if options.text_pair is None else {"text_pair": options.text_pair}
        data = [{"text": options.text} | pair]

    resumes = options.output not in (None, "-")
    with ExitStack() as stack:
        stack.enter_context(stopping_on_signals("Run the same command again to go on." * resumes))
        read = partial(open_data, options, data, emit, labelled=False)
        inference, given = stack.enter_context(open_inference(options, read, emit, labelled=False))
        task, table = inference.task, given.table
        if not isinstance(task, PredictingTask):
            raise InputError(f"The task {task.name} can't predict. Use isotrain evaluate instead.")
        if options.text_pair is not None and "text_pair" not in given.roles.columns:
            raise InputError("The model was not trained on sentence pairs. Drop --text-pair.")
        generation = task.resolve_generation(options.only(Generation))
        names = unused_names(list(task.added_types(generation)), table.columns, emit)
        launcher = stack.enter_context(inference.launcher)
        generates = bool(task.generated_columns)
        size = chunk_rows(inference, given.roles)
        load = Loader(task, inference.model_for_workers(generates=generates), generation)
        if not launcher.leads:
            deque(launcher.map(load, (), inference.logs), maxlen=0)
            return None

        types = {names[name]: kind for name, kind in task.added_types(generation).items()}
        saved = None
        if resumes:
            saved = stack.enter_context(_open_saved_answers(inference, given, load, size, options))
        sink: Any = Collector(data, table, types) if options.output is None else None
        if options.output is not None:
            sink = stack.enter_context(open_writer(options.output, table, types))

        tally, done = Tally(), 0
        emit(Activity("Predicting", done))
        for rows, answers in _predicted_batches(inference, given, load, size, saved, emit):
            sink.write(rows.columns | {names[name]: v for name, v in answers.columns.items()})
            tally.merge(answers.tally)
            done += len(rows)
            emit(Activity("Predicting", done))
        for sentence in tally.sentences() + ([] if isinstance(sink, Collector) else sink.notes()):
            emit(Notice(sentence))
        if isinstance(sink, Collector):
            return sink.result() if options.text is None else sink.result()[0]
    if resumes:
        emit(Notice(f"Wrote {done:,} rows to {options.output}."))
    return options.output


def chunk_rows(inference: Inference, roles: Table) -> int:
    generates = bool(getattr(inference.task, "generated_columns", ()))
    return roles.most_rows or CHUNK_ROWS[inference.launcher.hardware().device_type][generates]


@dataclass(frozen=True)
class Loader:
    task: PredictingTask
    model: TrainedModel
    generation: Generation

    def __call__(self, device: torch.device) -> Callable[[Chunk], Answers]:
        with out_of_memory_explained(INFERENCE_ADVICE):
            loaded = self.model.load(device, fast=not self.task.generated_columns)
        predictor = Predictor(self.task, loaded, self.generation, self.model.budget)
        with_kernels = kernels_for(self.model.precision)(predictor)
        return out_of_memory_explained(INFERENCE_ADVICE)(with_kernels)


def _predicted_batches(
    inference: Inference,
    given: Data,
    load: Loader,
    size: int,
    saved: SavedAnswers | None,
    emit: Listener,
) -> Iterator[tuple[Rows, Answers]]:
    """Yield each batch of rows with its predictions: saved ones first, then the workers'."""
    batches = given.table.batches(size)
    replayed = saved.chunks if saved else 0
    if saved and replayed:
        emit(Notice(f"Resuming an earlier prediction, which saved up to {replayed * size:,} rows."))
        yield from zip(islice(batches, replayed), saved.replay(), strict=True)

    # Workers get only the columns that the model reads. The full rows wait here for their results.
    waiting: deque[Rows] = deque()

    def chunks() -> Iterator[Chunk]:
        for first_row, rows in zip(count(replayed * size, size), batches):
            waiting.append(rows)
            yield Chunk(range(first_row, first_row + len(rows)), given.roles.of(rows))

    for answers in inference.launcher.map(load, chunks(), inference.logs):
        yield waiting.popleft(), saved.add(answers) if saved else answers


def _open_saved_answers(
    inference: Inference, given: Data, load: Loader, size: int, options: PredictOptions
) -> Any:
    # The token budget is left out, so that a run that met too little memory can go on with less.
    identity = [
        inference.source.fingerprint(weights=True),
        given.roles.fingerprint(),
        inference.task.encoding_key(training=False),
        load.generation.model_dump(),
        [code.digest for code in inference.source.code.values()],
        [load.model.precision, size, inference.task.settings.details],
    ]
    return saved_answers(Folder.at(options.output or "").url, identity)
