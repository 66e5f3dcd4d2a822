"""--generate: write an answer to each scored row as `predict` does, and compare it with its own."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa

from isotrain.commands.evaluate.sources import ScoredSource
from isotrain.commands.predict import Loader, chunk_rows
from isotrain.commands.trained import Inference
from isotrain.config.commands import EvaluateOptions, Generation
from isotrain.data.cache import Tally
from isotrain.data.table import Table
from isotrain.engine.evaluation import by_source
from isotrain.engine.order import Indices
from isotrain.errors import InputError, counted
from isotrain.events import Activity, Listener, Notice
from isotrain.workloads.text.inputs import Sources
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored, Values, figure
from isotrain.workloads.text.tasks.overlap import SCORES, overlap
from isotrain.workloads.text.tasks.predicting import Chunk, PredictingTask


@dataclass
class Written:
    """The scores of the generated answers. Only the leading driver has any."""

    by_name: dict[str, "array[float]"]
    """For each source, the `SCORES` of one row after another."""
    wrong: list[tuple[int, float, str]] = field(default_factory=list)
    """With --errors: the number, the ROUGE-L and the text of each answer that doesn't match."""

    def scores(self) -> dict[str, float]:
        each = {name: np.reshape(own, (-1, len(SCORES))) for name, own in self.by_name.items()}
        if not len(whole := np.concatenate([*each.values()])):
            raise InputError(
                "No row ends with an answer, so --generate has nothing to compare with. Give rows "
                "that do, or drop the option."
            )
        return _means(whole) | by_source(each, _means)

    def mistakes(self, scored: Scored) -> Mistakes:
        rows = np.array([row for row, _, _ in self.wrong], np.int64)
        overlaps, losses = np.array([rouge for _, rouge, _ in self.wrong]), scored.losses[rows]

        def describe(position: int, _: object) -> dict[str, object]:
            _, rouge, text = self.wrong[position]
            return {"prediction": text, "rouge_l": figure(rouge), "loss": figure(losses[position])}

        types = {"prediction": pa.string(), "rouge_l": pa.float64(), "loss": pa.float64()}
        answered = sum(map(len, self.by_name.values())) // len(SCORES)
        return Mistakes(
            rows, [-overlaps, losses], types, describe, among=counted(answered, "answer")
        )


@dataclass(frozen=True)
class Generator:
    inference: Inference
    load: Loader
    keeps_texts: bool

    @classmethod
    def of(cls, inference: Inference, sources: Sources, options: EvaluateOptions) -> Self:
        """Refuse a task or data that can't be scored this way, before any slow work."""
        task = inference.task
        if not (isinstance(task, PredictingTask) and task.has_answers):
            raise InputError(
                f"--generate compares a generated text with a row's own answer, and {task.name} "
                "has none. It is for sft, dpo and seq2seq. Drop the option."
            )
        for table in sources.values():
            assert isinstance(table, Table)
            if "input_ids" in table.columns:
                raise InputError(
                    f"--generate needs prompts and answers as text, and {table.name} is tokenised "
                    "already. Give the rows as they were before tokenising, or drop the option."
                )
        task.expect_generation()
        generation = task.resolve_generation(options.only(Generation))
        load = Loader(task, inference.model_for_workers(generates=True), generation)
        return cls(inference, load, options.errors is not None)

    def run(self, sources: list[ScoredSource], emit: Listener) -> Written:
        launcher, tally = self.inference.launcher, Tally()
        written = Written({source.name: array("d") for source in sources})
        scored = launcher.on_leader(lambda: [np.unique(source.row_numbers) for source in sources])
        waiting: deque[tuple[str, list[int], list[str]]] = deque()

        def chunks() -> Iterator[Chunk]:
            before = 0
            for source, numbers in zip(sources, scored, strict=True):
                for chunk, answers in self._questions(source.table, numbers, tally):
                    waiting.append((source.name, [before + n for n in chunk.numbers], answers))
                    yield chunk
                before += source.row_count

        emit(Activity("Generating", done := 0))
        for found in launcher.map(
            self.load, chunks() if launcher.leads else (), self.inference.logs
        ):
            name, rows, answers = waiting.popleft()
            for row, text, answer in zip(rows, found.columns["prediction"], answers, strict=True):
                matches, rouge = overlap(text, answer)
                written.by_name[name].extend([matches, rouge])
                if self.keeps_texts and not matches:
                    written.wrong.append((row, rouge, text))
            tally.merge(found.tally)
            emit(Activity("Generating", done := done + len(rows)))
        for sentence in tally.sentences():
            emit(Notice(f"Generating: {sentence}"))
        return written

    def _questions(
        self, table: Table, scored: Indices, tally: Tally
    ) -> Iterator[tuple[Chunk, list[str]]]:
        """The chunks that `predict` makes of `table`, without the rows that have no answer."""
        start = 0
        for batch in table.batches(chunk_rows(self.inference, table)):
            numbers = scored[slice(*np.searchsorted(scored, [start, start + len(batch)]))]
            rows, start = batch.take((numbers - start).tolist()), start + len(batch)
            answers = self.load.task.references(table, rows)
            for answer, place in zip(answers, rows.places, strict=True):
                if answer is None:
                    tally.add("left out for not ending with an answer to compare with", place)
            if kept := [position for position, answer in enumerate(answers) if answer is not None]:
                chunk = Chunk(numbers[kept].tolist(), rows.take(kept))
                yield chunk, [answer for answer in answers if answer is not None]


def _means(scores: Values) -> dict[str, float]:
    means = scores.mean(0).tolist() if len(scores) else [np.nan] * len(SCORES)
    return dict(zip(SCORES, means, strict=True))
