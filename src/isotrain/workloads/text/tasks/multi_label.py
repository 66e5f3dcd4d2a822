"""Predict any number of labels for each text or pair of texts."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.table import Rows, Table
from isotrain.data.tokens import Tokens
from isotrain.data.values import looks_like_number
from isotrain.data.views import BATCH_ROWS
from isotrain.engine.evaluation import Evaluation
from isotrain.errors import InputError
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.text.tasks import labels
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser, split_names
from isotrain.workloads.text.tasks.label_sets import (
    DELIMITERS,
    PLURAL_NAMES,
    LabelSets,
    flag_columns,
    joined_labels,
    sets_column,
)
from isotrain.workloads.text.tasks.labelled import LabelledTask
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored, figure
from isotrain.workloads.text.tasks.regression import Regression
from isotrain.workloads.text.tasks.sequence import SequenceTask, label_column
from isotrain.workloads.text.tasks.texts import text_columns

_PROBLEM_TYPE = "multi_label_classification"
_IDS = re.compile(r"\s*\d+(\s*,\s*\d+)*\s*")
_FEWEST_ROWS = 50
_SHARED_ROWS = 3
"""The curve that all labels share counts as this many rows of each label."""


class MultiLabel(LabelledTask, SequenceTask):
    name = "multi-label"
    higher_is_better: ClassVar = {"loss": False, "micro_f1": True, "macro_f1": True}
    scans_before_split = True
    label_dtype = "<i4"
    takes_tokens = False
    _sets: LabelSets
    _labelled_rows = _rows_before_holdout = 0

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        """Whether the data has sets of labels in a form that no other task can train on."""
        if (column := label_column(guesser, config)) is None:
            if CausalLanguageModel.supports(config) or not guesser.of_kind("text"):
                return False
            if (column := guesser.by_name("label", PLURAL_NAMES)) is None:
                flags = flag_columns(guesser)
                return len(flags) > 1 and set(guesser.of_kind("category")) <= set(flags)
        values = guesser.samples[column]
        if guesser.kinds[column] == "list":
            return not _tags_words(guesser, column)
        if any(isinstance(value, dict) for value in values):
            return True
        # Beside "4,27", which regression takes for a decimal, "6,9,27" can only be a set.
        are_ids = all(_IDS.fullmatch(str(value)) for value in values)
        no_amounts = are_ids and not all(map(looks_like_number, values))
        return no_amounts and Regression.matches_data(guesser, config)

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        classifies = any("SequenceClassification" in a for a in config.architectures or [])
        return classifies and config.problem_type == _PROBLEM_TYPE and config.num_labels > 1

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        if not labelled:
            return super().choose_columns(guesser, labelled=False)
        label = sets_column(guesser)
        return text_columns(guesser, [label, *split_names(label)]) | {"label": label}

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        self._sets, self._labelled_rows = LabelSets.of(table), 0
        counts: Counter[str] = Counter()
        types: set[type] = {int} if self._sets.width else set()
        most = 0
        for rows in table.batches(BATCH_ROWS):
            for value, flags in zip(rows.columns["label"], _read(self._sets, rows), strict=True):
                if flags is not None:
                    counts.update({name: int(applies) for name, applies in flags.items()})
                    self._labelled_rows += 1
                    most = max(most, sum(flags.values()))
                if flags and not self._sets.width:
                    items = value if isinstance(value, list) else [value]
                    types.update(type(labels.int_if_whole(item)) for item in items)
            labels.check_class_count(counts, table.name)
        if not most:
            raise InputError(f"No row of {table.name} has a label. Check --label-column.")
        if self._sets.delimiter and (mixed := joined_labels(counts, DELIMITERS)):
            raise InputError(
                f"{table.name} separates labels with {self._sets.delimiter!r}, but "
                f"{labels.listed(mixed)} seems to join labels in another way. Use one separator, "
                "or write each row's labels as a JSON list."
            )
        notices = self.use_labels(counts, table.name)
        self.config.problem_type = _PROBLEM_TYPE
        self.settings.label_type = labels.label_type(types, self.config.id2label.values())
        return [*self._notices(most), *notices]

    def _notices(self, most_in_a_row: int) -> Iterator[str]:
        if (held := self._rows_before_holdout - self._labelled_rows) > 0:
            yield f"{held:,} rows are held out of training, to choose each label's threshold."
        else:
            yield "No rows are held out (--threshold-fraction), so every threshold is 0.5."
        if self._sets.width:
            yield f"Each row has a 0 or a 1 for each of the labels 0 to {self._sets.width - 1}."
        if joined := joined_labels(self._counts, " ./+"):
            yield (
                f"Each of these is one label, though made of others: {labels.listed(joined)}. "
                "To give several, put commas between them, in a cell that is stored as text."
            )
        if most_in_a_row < 2:
            yield (
                "No row has more than one label. Separate labels with a comma, a semicolon or |. "
                "If each row has exactly one, --task classification fits better."
            )
        if unseen := [name for name, count in self._counts.items() if not count]:
            yield f"Labels that no training row has: {labels.listed(unseen)}."

    def labels_in(self, table: Table) -> Iterator[str]:
        sets = LabelSets.of(table, self.config.id2label.values())
        for rows in table.batches_of(["label"], BATCH_ROWS):
            for flags in _read(sets, rows):
                yield from _applying(flags)

    def strata(self, rows: Rows) -> list[str]:
        """A row's rarest label, so that rare labels are on both sides of a split."""
        numbers, names = self.label_numbers(training=False), self.config.id2label
        strata = []
        for flags, place in zip(_read(self._sets, rows), rows.places, strict=True):
            own = [names[number] for number in numbers.of(_applying(flags), place, Tally())]
            strata.append(min(own, key=lambda name: (self._counts[name], name), default=""))
        return strata

    def calibration_fraction(self, table: Table, recipe: Recipe) -> float:
        """By default a tenth, but from 40 to 4,000 rows, and never more than a fifth."""
        sets = LabelSets.of(table)
        rows = sum(f is not None for part in table.batches(BATCH_ROWS) for f in _read(sets, part))
        self._rows_before_holdout = rows
        if recipe.threshold_fraction is not None:
            return recipe.threshold_fraction
        return min(max(0.1, 40 / rows), 4000 / rows, 0.2) if rows >= _FEWEST_ROWS else 0.0

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        sets = LabelSets.of(table, self.config.id2label.values())
        if training and self._was_misread(table, sets):
            raise InputError(
                f"{table.name} writes its labels in another form than the mixture's other sources. "
                "Use one form in all of them, such as a JSON list of names."
            )
        if not training and sets.width not in (None, self.config.num_labels):
            raise InputError(
                f"{table.name} has a 0 or a 1 for each of {sets.width} labels, and the model has "
                f"{self.config.num_labels}. Give a value for each of the model's, or give names."
            )
        return partial(self._encode, sets=sets, numbers=self.label_numbers(training=training))

    def _was_misread(self, source: Table, sets: LabelSets) -> bool:
        """`scan_data` reads all sources in one way, so it may take "a,b" for one label."""
        unsplit = {mark for name in self._counts for mark in DELIMITERS if mark in name}
        misread = bool(unsplit) and LabelSets.of(source).delimiter in unsplit
        return misread or sets.width != self._sets.width

    def _encode(self, rows: Rows, sets: LabelSets, numbers: labels.LabelNumbers) -> Encoded:
        def read_label(flags: dict[str, bool], place: str, tally: Tally) -> tuple[list[int], float]:
            if not (own := _applying(flags)):
                tally.add("with no label, read as a text to which no label applies", place)
            if len(own) < len(flags) < self.config.num_labels:
                tally.add("with a 0 or a 1 for only some labels, so that the rest are 0", place)
            return sorted(set(numbers.of(own, place, tally))), 1.0

        parsed = Rows(rows.columns | {"label": _read(sets, rows)}, rows.places)
        return self.encode_labelled(parsed, read_label)

    def initial_bias(self, examples: Tokens) -> list[float]:
        """Each label's log-odds. From 0, the first steps would only learn that labels are rare."""
        counts = [self._counts[name] for _, name in sorted(self.config.id2label.items())]
        rows = self._labelled_rows
        return [math.log((count + 0.5) / (max(rows - count, 0) + 0.5)) for count in counts]

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        targets = np.zeros((len(examples), len(self.label_names)), np.float32)
        for row, example in zip(targets, examples, strict=True):
            row[example["label"]] = 1
        return self.pad_inputs(examples) | {"labels": torch.from_numpy(targets)}

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        logits, targets = logits_of(model, batch), batch["labels"]
        known = targets[:, : logits.shape[1]]  # Unseen labels count in the metrics only.
        losses = binary_cross_entropy_with_logits(logits, known, reduction="none").mean(1)
        outputs = {} if model.training else {"logits": logits, "truth": targets.bool()}
        return LossOutput(losses.sum(), outputs=outputs, row_losses=losses.detach())

    def calibrate(self, evaluation: Evaluation) -> dict[str, Any]:
        logits, truth = evaluation.outputs["logits"], evaluation.outputs["truth"]
        chosen = choose_thresholds(logits, truth[:, : logits.shape[1]])
        return {"thresholds": {self.config.id2label[n]: value for n, value in enumerate(chosen)}}

    def _applies(self, scores: Tensor) -> Tensor:
        saved, names = self.settings.details.get("thresholds", {}), self.config.id2label
        return scores > torch.tensor([saved.get(names[n], 0.5) for n in range(len(names))])

    def _truth_and_found(self, evaluation: Evaluation) -> tuple[Tensor, Tensor]:
        found = self._applies(evaluation.outputs["logits"].sigmoid())
        return evaluation.outputs["truth"], pad(found, (0, len(self._unseen)))

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        truth, found = self._truth_and_found(evaluation)
        hits, sizes = (truth & found).sum(0).double(), truth.sum(0) + found.sum(0)
        # A label that is neither true nor predicted has no F1, and is left out of the mean.
        return {
            "micro_f1": float(2 * hits.sum() / sizes.sum()),
            "macro_f1": float((2 * hits / sizes).nanmean()),
        }

    def confusions(self, evaluation: Evaluation) -> list[tuple[str, str, int]]:
        return []

    def mistakes(self, scored: Scored) -> Mistakes:
        truth, found = self._truth_and_found(scored.evaluation)
        differences = (truth != found).sum(1).numpy()
        wrong, names = np.flatnonzero(differences), self.label_names
        rows, logits = scored.rows[wrong], scored.evaluation.outputs["logits"]

        def named(flags: Tensor) -> list[str]:
            return [names[number] for number in flags.nonzero()[:, 0].tolist()]

        def describe(position: int, _: object) -> dict[str, Any]:
            example = wrong[position]
            return self._answer(logits[example].sigmoid(), found[example]) | {
                "missed": named(truth[example] & ~found[example]),
                "extra": named(found[example] & ~truth[example]),
                "loss": figure(scored.losses[rows[position]]),
            }

        texts = pa.list_(pa.string())
        types = self.output_types | {"missed": texts, "extra": texts, "loss": pa.float64()}
        return Mistakes(rows, [differences[wrong], scored.losses[rows]], types, describe)

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"prediction": pa.list_(self.label_type), "scores": pa.list_(pa.float64())}

    @property
    def ranking_types(self) -> dict[str, pa.DataType]:
        return self.top_label_types

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        scores = self.logits(model, examples).sigmoid()
        return [
            self._answer(row, applies) | self.top_labels(row, generation.top_k)
            for row, applies in zip(scores, self._applies(scores), strict=True)
        ]

    def _answer(self, scores: Tensor, applies: Tensor) -> dict[str, Any]:
        row = scores.tolist()
        found = sorted(applies.nonzero()[:, 0].tolist(), key=row.__getitem__, reverse=True)
        return {
            "prediction": [*map(self.typed_label, found)],
            "scores": [round(row[number], 6) for number in found],
        }


def choose_thresholds(logits: Tensor, truth: Tensor) -> list[float]:
    """For each label, the probability above which predicting it gives the best F1.

    A label's own few rows would give a threshold that fits only them. So its curve of F1 against
    the threshold is smoothed, and averaged with the mean curve of all labels. The thresholds come
    from a fixed grid, which hides the rounding that differs between layouts.
    """
    logits, positives = logits.double(), truth.sum(0)
    if not positives.any() or not logits.isfinite().all():
        return [0.5] * len(positives)
    grid = torch.arange(-180, 121, dtype=torch.float64) / 20
    # A row this near to a threshold counts partly on each side of it.
    softness = (logits.std(0, correction=0) / 8).clamp(min=0.025)

    def f1_at(cut: Tensor) -> Tensor:
        found = torch.sigmoid((logits - cut) / softness)
        return 2 * (found * truth).sum(0) / (found.sum(0) + positives).clamp(min=1)

    curves = torch.stack([f1_at(cut) for cut in grid])
    shared = curves[:, positives > 0].mean(1, keepdim=True)
    blended = (positives * curves + _SHARED_ROWS * shared) / (positives + _SHARED_ROWS)
    # Where a curve is flat, take the end that is nearest to a probability of one half.
    best = grid[(blended - 0.001 * grid.abs()[:, None]).argmax(0)]
    return [float(f"{value:.4g}") for value in best.sigmoid().tolist()]


def _tags_words(guesser: ColumnGuesser, column: str) -> bool:
    """Whether the lists have a tag for each word of the text."""
    names = [tags for tags in guesser.samples[column] if isinstance(tags, list) and len(tags) > 1]
    if any(tags.count("O") > 1 or (tags.count("O") and "B-" in str(tags)) for tags in names):
        return True  # Even if some row's tags don't line up with its words, which is an error.
    text = guesser.find("text", ("tokens", "words", *TEXT_NAMES), "text", [column])
    if text is None or guesser.kinds[text] == "list":
        return text is not None or not guesser.of_kind("text")
    pairs = zip(guesser.samples[text], guesser.samples[column], strict=False)
    return all(isinstance(tags, list) and len(str(x).split()) == len(tags) for x, tags in pairs)


def _read(sets: LabelSets, rows: Rows) -> list[dict[str, bool] | None]:
    return list(map(sets.read, rows.columns["label"], rows.places))


def _applying(flags: dict[str, bool] | None) -> list[str]:
    return [name for name, applies in (flags or {}).items() if applies]
