"""The base of the tasks that give one answer for each text or pair of texts."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrain.config.commands import Generation
from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.table import Rows, Table, by_row
from isotrain.data.values import is_blank
from isotrain.models.configs import has_class, is_language_model
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text import tokenizing
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.guessing import LABEL_NAMES, TEXT_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.predicting import Inputs, PredictingTask
from isotrain.workloads.text.tasks.texts import text_columns
from isotrain.workloads.text.tasks.token_columns import IDS, token_columns, unless_tokenised
from isotrain.workloads.text.tasks.token_rows import as_example, read_token_rows, without_enclosing
from isotrain.workloads.text.tasks.truncation import encode_start, sides_of, truncated


class SequenceTask(PredictingTask):
    auto_class = "AutoModelForSequenceClassification"
    defaults = Defaults(global_batch_size=32, epochs=3, min_steps=200)
    takes_tokens = True
    label_dtype: str

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        super().__init__(settings, config, tokenizer)
        # A decoder classifies from its last real token, which it finds by the padding id.
        config.get_text_config().pad_token_id = tokenizer.pad_token_id

    @classmethod
    def supports(cls, config: Any) -> bool:
        return has_class(config, cls.auto_class)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        label = guesser.by_name("label", LABEL_NAMES)
        texts = partial(text_columns, guesser, [label] if label else [])
        columns = unless_tokenised(guesser, texts, labelled=labelled)
        columns = columns or token_columns(guesser, "token_type_ids")
        if labelled:
            taken = list(columns.values())
            columns["label"] = guesser.require("label", LABEL_NAMES, "category", taken)
        return columns

    @property
    def dtypes(self) -> dict[str, str]:
        return self._dtypes(self.settings.columns)

    def dtypes_of(self, table: Table) -> dict[str, str]:
        return self._dtypes(table.columns)

    def _dtypes(self, roles: Collection[str]) -> dict[str, str]:
        segments = {"token_type_ids": "<i1"} if self._has_segments(roles) else {}
        return {"input_ids": "<i4", "label": self.label_dtype} | segments

    def _has_segments(self, roles: Collection[str]) -> bool:
        pairs = "text_pair" in roles or "token_type_ids" in roles
        return pairs and "token_type_ids" in self.tokenizer.model_input_names

    def encode_labelled(
        self, rows: Rows, read_label: Callable[[Any, str, Tally], tuple[Any, float]]
    ) -> Encoded:
        """Encode rows. `read_label` turns a label into its target or targets, and its weight."""
        encoded = Encoded()
        examples, lengths = (
            self._read_tokens(rows, encoded.tally) if IDS in rows.columns else self._tokenize(rows)
        )
        for example, length, value, place in zip(
            examples, lengths, rows.columns["label"], rows.places, strict=True
        ):
            if is_blank(value):
                encoded.tally.add("skipped for having no label", place)
            elif not len(example[IDS]):
                encoded.tally.add("skipped for having no tokens", place)
            elif length <= self.settings.max_length or self.keep_long_row(
                length, place, encoded.tally
            ):
                target, weight = read_label(value, place, encoded.tally)
                targets = target if isinstance(target, list) else [target]
                encoded.add(example | {"label": targets}, weight)
                encoded.rows_used += 1
        return encoded

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        return self.pad_inputs(examples) | {
            "labels": torch.tensor([example["label"][0].item() for example in examples]),
            "weights": torch.tensor([float(example["weight"]) for example in examples]),
        }

    def describe_example(self, example: dict[str, Any]) -> str:
        text = self.tokenizer.decode(example["input_ids"].tolist())
        return f"{text} -> ⟦{', '.join(map(self.describe_label, example['label'].tolist()))}⟧"

    @abstractmethod
    def describe_label(self, target: Any) -> str: ...

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        return self.one_example_each(*self._tokenize(rows), rows.places)

    def logits(self, model: Any, examples: list[Example]) -> Tensor:
        return logits_of(model, self.pad_inputs(examples), model.device).cpu()

    def _read_tokens(self, rows: Rows, tally: Tally) -> tuple[list[Example], list[int]]:
        """Like `_tokenize`. A long row keeps its closing tokens, as some models classify there."""
        examples, lengths, limit = [], [], self.settings.max_length
        for row, _ in read_token_rows(self, rows, tally):
            length, after = len(row[IDS]), without_enclosing(row[IDS], *self.enclosing_tokens)[2]
            excess = slice(limit - len(after), length - len(after))
            examples.append(as_example({role: np.delete(row[role], excess) for role in row}))
            lengths.append(length)
        return examples, lengths

    def _tokenize(self, rows: Rows) -> tuple[list[Example], list[int]]:
        """Return the truncated examples, and their lengths before truncation."""
        sides = [rows.texts(role) for role in ("text", "text_pair") if role in rows.columns]
        sizes = [sum(map(len, texts)) for texts in zip(*sides, strict=True)]
        found: list[tuple[Example, int]] = []
        names = self._dtypes(rows.columns)
        segments = "token_type_ids" in names
        for group in tokenizing.groups(sizes):
            row, place = [side[group.start] for side in sides], rows.places[group.start]
            if sizes[group.start] > tokenizing.WINDOW_CHARACTERS and self.tokenizer.is_fast:
                long, length = encode_start(
                    self.tokenizer, row, place, self.settings.max_length, self.counted
                )
                found.append(({name: long[name] for name in names if name in long}, length))
            else:
                tokenizing.check_uncut(sizes[group.start], place)
                found += self._tokenize_group([side[group] for side in sides], segments=segments)
        # Without special tokens, an empty text has no tokens. Give it one padding token.
        stand_in: Example = {"input_ids": [self.tokenizer.pad_token_id], "token_type_ids": [0]}
        examples = [e if e["input_ids"] else {k: stand_in[k] for k in e} for e, _ in found]
        return examples, [length for _, length in found]

    def _tokenize_group(
        self, sides: list[list[str]], *, segments: bool
    ) -> Iterator[tuple[Example, int]]:
        limit = self.settings.max_length
        tokenize = partial(
            self.tokenizer,
            return_attention_mask=False,
            return_token_type_ids=segments,
            verbose=False,
        )
        encoded = tokenize(*sides)
        for row, example in enumerate(by_row(encoded)):
            if (length := len(example["input_ids"])) <= limit:
                yield example, length
            elif self.tokenizer.is_fast:
                yield truncated(example, sides_of(encoded.encodings[row]), limit), length
            else:
                alone = ([side[row]] for side in sides)
                yield next(by_row(tokenize(*alone, truncation=True, max_length=limit))), length


def label_column(guesser: ColumnGuesser, config: Any) -> str | None:
    """Return the label column, or None if the data has no obvious one."""
    if named := guesser.by_name("label", LABEL_NAMES):
        return named
    # For a language model, a column of short values may well be metadata and not labels.
    if is_language_model(config):
        return None
    text = guesser.by_name("text", TEXT_NAMES)
    return guesser.find("label", (), "category", [text] if text else [])
