"""Predict one tag for each word, from the word's first token."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.table import Rows, Table
from isotrain.data.views import BATCH_ROWS
from isotrain.engine.evaluation import Evaluation
from isotrain.errors import InputError
from isotrain.models.configs import has_class
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text import tokenizing
from isotrain.workloads.text.tasks import labels
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import IGNORED, Batch, logits_of, pad, token_losses
from isotrain.workloads.text.tasks.entities import TagScheme
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.labelled import LabelledTask
from isotrain.workloads.text.tasks.mistakes import Mistakes, RowReader, Scored, figure
from isotrain.workloads.text.tasks.predicting import Inputs, PredictingTask
from isotrain.workloads.text.tasks.words import running_words_of, tags_of, words_of

_WORD_NAMES = ("tokens", "words", *TEXT_NAMES)
_TAG_NAMES = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos")
_ENTITY_METRICS = ("entity_f1", "entity_precision", "entity_recall")
_SPLIT = "split into parts of up to"


class TokenClassification(LabelledTask, PredictingTask):
    name = "token-classification"
    auto_class = "AutoModelForTokenClassification"
    scans_before_split = True
    defaults = Defaults(global_batch_size=16, epochs=3, min_steps=300)
    higher_is_better: ClassVar = dict.fromkeys(("accuracy", *_ENTITY_METRICS), True) | {
        "loss": False
    }
    # Without this, a byte-level tokenizer would treat the words as having no spaces between them.
    tokenizer_settings: ClassVar = {"add_prefix_space": True}
    _best_metric: str | None = None

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        columns = [guesser.by_name("text", _WORD_NAMES), guesser.by_name("label", _TAG_NAMES)]
        return all(column and guesser.kinds[column] == "list" for column in columns)

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        return any("TokenClassification" in name for name in config.architectures or [])

    @classmethod
    def supports(cls, config: Any) -> bool:
        return has_class(config, cls.auto_class)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        tags = guesser.by_name("label", _TAG_NAMES)
        columns = {"text": guesser.require("text", _WORD_NAMES, "list", [tags] if tags else [])}
        if labelled:
            columns["label"] = guesser.require("label", _TAG_NAMES, "list", [columns["text"]])
        return columns

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        counts: Counter[str] = Counter()
        for rows in table.batches(BATCH_ROWS):
            counts.update(_tags(rows))
            labels.check_class_count(counts, table.name)
        notices = self.use_labels(counts, table.name)
        best = recipe.best_metric or ""  # It may start with the name of an evaluation source.
        self._best_metric = next(filter(best.endswith, _ENTITY_METRICS), None)
        return [*notices, *self._scheme_notices()]

    def labels_in(self, table: Table) -> Iterator[str]:
        return chain.from_iterable(map(_tags, table.batches_of(["label"], BATCH_ROWS)))

    @property
    def _scheme(self) -> TagScheme:
        return TagScheme(self.label_names.values())

    def _scheme_notices(self) -> Iterator[str]:
        if all(labels.value_key(tag).isdigit() for tag in self._counts):
            yield "The tags are numbers. Entity scores need names such as B-PER and O."
        if self._scheme.joins_neighbours:
            yield "The tags have no B- or I-, so neighbouring words with one tag are one entity."
        if not self._scheme.has_entities and self._best_metric:
            yield f"The tags mark no entities, so {self._best_metric} is the accuracy per word."

    @property
    def dtypes(self) -> dict[str, str]:
        return {"input_ids": "<i4", "labels": "<i4", "_part": "<i8"}

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return partial(self._encode, numbers=self.label_numbers(training=training))

    def _encode(self, rows: Rows, numbers: labels.LabelNumbers) -> Encoded:
        encoded, known = Encoded(), self.config.id2label
        for text, value, place in zip(
            rows.columns["text"], rows.columns["label"], rows.places, strict=True
        ):
            words, tags = words_of(text, place), tags_of(value, place)
            if not any(tags):
                encoded.tally.add("skipped for having no tags", place)
                continue
            if len(words) != len(tags):
                raise InputError(
                    f"{place}: {len(words)} words have {len(tags)} tags. Give each word one tag."
                )
            ids = iter(numbers.of(filter(None, tags), place, encoded.tally))
            targets = iter([next(ids) if tag else IGNORED for tag in tags])
            windows = self._windows(words, place, encoded.tally)
            encoded.rows_used += bool(windows)
            first = len(encoded.examples)
            for window in windows:
                marks = [next(targets) if starts else IGNORED for starts in window["starts"]]
                if len(marks) > marks.count(IGNORED):
                    tagged = sum(mark in known for mark in marks)  # An unseen tag has no loss.
                    example: Example = {"input_ids": window["input_ids"], "labels": marks}
                    encoded.add(example | {"_part": [len(encoded.examples) - first]}, tagged)
        return encoded

    def regroup(self, batches: Iterable[Encoded]) -> Iterator[Encoded]:
        """Add each example's position in its source. Stored runs' fingerprints include it."""
        positions = count()
        for encoded in batches:
            for example in encoded.examples:
                example["_part"] = [next(positions), example["_part"][0]]
            yield encoded

    def _windows(self, words: list[str], place: str, tally: Tally) -> list[Example]:
        """Split a sentence into parts that fit the model. Return none if --overlong drops it."""
        if not words:
            return []
        before, after = self.enclosing_tokens
        room = self.settings.max_length - len(before) - len(after)
        stand_in = self.tokenizer.unk_token_id or self.tokenizer.pad_token_id
        pieces = [ids[:room] or [stand_in] for ids in self._word_ids(words, place, room)]
        length = sum(map(len, pieces))
        if length > room and not self.keep_long_row(length, place, tally, _SPLIT):
            return []
        groups: list[list[list[int]]] = [[]]
        used = 0
        for piece in pieces:
            if used + len(piece) > room:
                groups.append([])
                used = 0
            groups[-1].append(piece)
            used += len(piece)
        return [
            {
                "input_ids": [*before, *chain(*group), *after],
                "starts": [0] * len(before)
                + [int(i == 0) for piece in group for i in range(len(piece))]
                + [0] * len(after),
            }
            for group in groups
        ]

    def _word_ids(self, words: list[str], place: str, room: int) -> Iterator[list[int]]:
        # A word's result takes about as much memory as 50 more characters would.
        for group in tokenizing.groups([len(word) + 50 for word in words]):
            if len(words[group.start]) > tokenizing.WINDOW_CHARACTERS:
                yield next(
                    tokenizing.token_ids(self.tokenizer, words[group], [place], room)
                ).tolist()
            else:
                alone = [[word] for word in words[group]]
                encoded = self.tokenizer(alone, is_split_into_words=True, add_special_tokens=False)
                yield from encoded["input_ids"]

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        return self.pad_inputs(examples) | {
            "labels": pad([example["labels"] for example in examples], IGNORED),
            "parts": pad([example["_part"] for example in examples], 0),
        }

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        logits, targets = logits_of(model, batch), batch["labels"]
        known = (
            targets.masked_fill(targets >= logits.shape[-1], IGNORED) if self._unseen else targets
        )
        loss, row_losses = token_losses(logits, known)
        if model.training:
            return LossOutput(loss, row_losses=row_losses)
        tagged = targets != IGNORED
        pairs = torch.stack([targets, logits.argmax(-1)], dim=-1)[tagged]
        outputs = {"pairs": pairs, "words": tagged.sum(dim=1), "parts": batch["parts"]}
        return LossOutput(loss, outputs=outputs, row_losses=row_losses)

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        pairs, scheme, names = evaluation.outputs["pairs"], self._scheme, self.label_names
        accuracy = int((pairs[:, 0] == pairs[:, 1]).sum()) / len(pairs)
        if not scheme.has_entities:
            asked = [self._best_metric] if self._best_metric else []
            return dict.fromkeys([*asked, "accuracy"], accuracy)
        true_count = found_count = correct = 0
        for sentence in _sentences(evaluation):
            true, found = (
                set(scheme.entities([names[n] for n in numbers])) for numbers in sentence.T.tolist()
            )
            true_count, found_count = true_count + len(true), found_count + len(found)
            correct += len(true & found)
        return {
            "entity_f1": 2 * correct / max(true_count + found_count, 1),
            "entity_precision": correct / max(found_count, 1),
            "entity_recall": correct / max(true_count, 1),
            "accuracy": accuracy,
        }

    def mistakes(self, scored: Scored) -> Mistakes:
        outputs, names = scored.evaluation.outputs, self.label_names
        # Put every word in the data's order, which joins the parts of a split sentence.
        sizes = outputs["words"].numpy()
        order = np.repeat(scored.evaluation.rows, sizes).argsort(kind="stable")
        pairs, row_of_word = outputs["pairs"].numpy()[order], np.repeat(scored.rows, sizes)[order]
        rows, counts = np.unique(row_of_word[pairs[:, 0] != pairs[:, 1]], return_counts=True)

        def describe(position: int, read: RowReader) -> dict[str, Any]:
            row = read(number := int(rows[position]))
            start, stop = np.searchsorted(row_of_word, [number, number + 1])
            tagged, prediction, wrong = iter(pairs[start:stop].tolist()), [], []
            words = words_of(row.columns["text"][0], row.places[0])
            for word, tag in zip(words, _tags(row, blanks=True), strict=True):
                true, found = next(tagged) if tag else (IGNORED, IGNORED)
                prediction.append(names.get(found, ""))
                if true != found:
                    wrong.append({"word": word, "tag": tag, "prediction": names[found]})
            loss = figure(scored.losses[number])
            return {"prediction": prediction, "wrong_words": wrong, "loss": loss}

        word = pa.struct(dict.fromkeys(("word", "tag", "prediction"), pa.string()))
        types = {"prediction": pa.list_(pa.string()), "wrong_words": pa.list_(word)}
        return Mistakes(
            rows, [counts, scored.losses[rows]], types | {"loss": pa.float64()}, describe
        )

    def describe_example(self, example: dict[str, Any]) -> str:
        tokens = self.tokenizer.convert_ids_to_tokens(example["input_ids"].tolist())
        return " ".join(
            token if number == IGNORED else f"{token}⟦{self.describe_label(number)}⟧"
            for token, number in zip(tokens, example["labels"].tolist(), strict=True)
        )

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        entity = pa.struct({"type": pa.string(), "text": pa.string()})
        texts = pa.list_(pa.string())
        return {"prediction": texts, "tagged_words": texts, "entities": pa.list_(entity)}

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        inputs = Inputs([], [], Tally())
        for row, (text, place) in enumerate(zip(rows.columns["text"], rows.places, strict=True)):
            windows = self._windows(running_words_of(text, place), place, inputs.tally)
            inputs.examples.extend(windows)
            inputs.rows.extend([row] * len(windows))
        return inputs

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        best = logits_of(model, self.pad_inputs(examples), model.device).argmax(-1).tolist()
        return [
            [self.config.id2label[row[i]] for i, starts in enumerate(example["starts"]) if starts]
            for row, example in zip(best, examples, strict=True)
        ]

    def answers(self, rows: Rows, results: list[list[Any]]) -> list[dict[str, Any]]:
        answers, scheme = [], self._scheme
        for text, place, parts in zip(rows.columns["text"], rows.places, results, strict=True):
            words, tags = running_words_of(text, place), list(chain(*parts))
            entities = [
                {"type": entity.type, "text": " ".join(words[entity.start : entity.stop])}
                for entity in scheme.entities(tags)
            ]
            answers.append({"prediction": tags, "tagged_words": words, "entities": entities})
        return answers


def _tags(rows: Rows, *, blanks: bool = False) -> Iterator[str]:
    tags = chain.from_iterable(map(tags_of, rows.columns["label"], rows.places))
    return tags if blanks else filter(None, tags)


def _sentences(evaluation: Evaluation) -> Iterator[torch.Tensor]:
    """Each sentence's pairs of a true and a predicted tag, joined again if it was split."""
    pieces = evaluation.outputs["pairs"].split(evaluation.outputs["words"].tolist())
    sentences: list[list[torch.Tensor]] = []
    parts = evaluation.outputs["parts"][:, 1].tolist()
    for _, part, piece in sorted(zip(evaluation.rows.tolist(), parts, pieces, strict=True)):
        if part == 0:
            sentences.append([])
        sentences[-1].append(piece)
    return map(torch.cat, sentences)
