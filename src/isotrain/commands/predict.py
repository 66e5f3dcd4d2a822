"""`isotrain predict`: stream rows through the workers, and write the results in input order."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch

from isotrain.commands.batch_sizes import CHUNK_ROWS
from isotrain.commands.saved_answers import SavedAnswers, saved_answers
from isotrain.commands.trained import Inference, TrainedModel, open_inference
from isotrain.config.commands import Generation, PredictOptions
from isotrain.data.cache import Tally
from isotrain.data.collectors import Collector
from isotrain.data.table import Rows
from isotrain.data.writers import check_destination, open_writer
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
        inference = stack.enter_context(open_inference(options, data, emit, labelled=False))
        task, table = inference.task, inference.table
        if not isinstance(task, PredictingTask):
            raise InputError(f"The task {task.name} can't predict. Use isotrain evaluate instead.")
        if options.text_pair is not None and "text_pair" not in inference.roles.columns:
            raise InputError("The model was not trained on sentence pairs. Drop --text-pair.")
        generation = task.resolve_generation(options.only(Generation))
        names = _unused_names(list(task.output_types), table.columns, emit)
        launcher = stack.enter_context(inference.launcher)
        generates = bool(task.generated_columns)
        size = inference.roles.most_rows or CHUNK_ROWS[launcher.hardware().device_type][generates]
        load = _Loader(task, inference.model_for_workers(generates=generates), generation)
        if not launcher.leads:
            deque(launcher.map(load, (), inference.logs), maxlen=0)
            return None

        types = {names[name]: kind for name, kind in task.output_types.items()}
        saved = None
        if resumes:
            saved = stack.enter_context(_open_saved_answers(inference, load, size, options))
        sink: Any = Collector(data, table, types) if options.output is None else None
        if options.output is not None:
            sink = stack.enter_context(open_writer(options.output, table, types))

        tally, done = Tally(), 0
        emit(Activity("Predicting", done))
        for rows, answers in _predicted_batches(inference, load, size, saved, emit):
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


@dataclass(frozen=True)
class _Loader:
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
    inference: Inference, load: _Loader, size: int, saved: SavedAnswers | None, emit: Listener
) -> Iterator[tuple[Rows, Answers]]:
    """Yield each batch of rows with its predictions: saved ones first, then the workers'."""
    batches = inference.table.batches(size)
    replayed = saved.chunks if saved else 0
    if saved and replayed:
        emit(Notice(f"Resuming an earlier prediction, which saved up to {replayed * size:,} rows."))
        yield from zip(islice(batches, replayed), saved.replay(), strict=True)

    # Workers get only the columns that the model reads. The full rows wait here for their results.
    waiting: deque[Rows] = deque()

    def chunks() -> Iterator[Chunk]:
        for first_row, rows in zip(count(replayed * size, size), batches):
            waiting.append(rows)
            yield Chunk(first_row, inference.roles.of(rows))

    for answers in inference.launcher.map(load, chunks(), inference.logs):
        yield waiting.popleft(), saved.add(answers) if saved else answers


def _open_saved_answers(
    inference: Inference, load: _Loader, size: int, options: PredictOptions
) -> Any:
    # The token budget is left out, so that a run that met too little memory can go on with less.
    identity = [
        inference.source.fingerprint(weights=True),
        inference.roles.fingerprint(),
        inference.task.encoding_key(training=False),
        load.generation.model_dump(),
        [load.model.precision, size, inference.task.settings.details],
    ]
    return saved_answers(Folder.at(options.output or "").url, identity)


def _unused_names(wanted: list[str], taken: list[str], emit: Listener) -> dict[str, str]:
    """Name the output columns. A name that the input already has gets a suffix such as _2."""
    names = {}
    for name in wanted:
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        names[name] = next(candidate for candidate in candidates if candidate not in taken)
        if names[name] != name:
            emit(Notice(f"The data has a column {name!r}, so the new one is {names[name]!r}."))
    return names
