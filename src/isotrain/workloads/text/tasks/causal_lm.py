"""Predict each next token of running text."""

from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Tally
from isotrain.data.table import Rows, Table
from isotrain.engine.order import Indices
from isotrain.models.configs import is_language_model
from isotrain.models.fast import next_token_loss_of, packer_of
from isotrain.models.source import Source
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import IGNORED, Batch, sum_by_row
from isotrain.workloads.text.tasks.documents import document_starts, length_limits, run_by_document
from isotrain.workloads.text.tasks.generative import GenerativeTask
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.token_columns import IDS, language_columns, unless_tokenised
from isotrain.workloads.text.tasks.token_rows import WholeRows, as_example, read_token_rows
from isotrain.workloads.text.tokenizing import Ids, token_ids

_BLOCKS_AT_ONCE = 4096


class CausalLanguageModel(GenerativeTask):
    name = "causal-lm"
    defaults = Defaults(global_batch_size=8, epochs=1, min_steps=100)
    default_new_tokens = 64
    cuts_texts = True
    joins_texts = True
    takes_tokens = True

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        has_text = len(guesser.table.columns) == 1 or guesser.find("text", TEXT_NAMES, "text")
        return bool(has_text) and cls.supports(config)

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        return cls.supports(config) and is_language_model(config)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        text = partial(cls._text_column, guesser, labelled=labelled)
        return unless_tokenised(guesser, text, labelled=labelled) or language_columns(guesser)

    @staticmethod
    def _text_column(guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        settled = labelled or "text" in guesser.named
        prompt = None if settled else guesser.by_name("prompt", ("prompt",))
        return {"text": prompt or guesser.require("text", TEXT_NAMES, "text")}

    def configure(self, model: Source, recipe: Recipe | None) -> None:
        if recipe and recipe.document_attention:
            self.settings.details = {"document_attention": True}
        # Only a block's tokens tell how many documents start in it, whatever its source.
        self.loss_counts_targets = self.by_document

    @property
    def by_document(self) -> bool:
        return bool(self.settings.details.get("document_attention"))

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        notices = super().scan_data(table, recipe)
        if self.by_document:  # Tokens from elsewhere may end their documents with another.
            end = f"{self.tokenizer.eos_token!r} (id {self.tokenizer.eos_token_id})"
            notices.append(f"Attention stays inside each document, which ends with {end}.")
        return notices

    @property
    def dtypes(self) -> dict[str, str]:
        return {"input_ids": "<i4"}

    def dtypes_of(self, table: Table) -> dict[str, str]:
        return self.dtypes | ({"labels": "<i4"} if "labels" in table.columns else {})

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return self._encode_tokens if IDS in table.columns else self._encode_documents

    def _encode_tokens(self, rows: Rows) -> Encoded:
        encoded = WholeRows(block_size=self.settings.max_length)
        for row, place in read_token_rows(self, rows, encoded.tally):
            if len(row[IDS]):
                encoded.add(as_example(row), 0)
                encoded.places.append(place)
                encoded.rows_used += 1
            else:
                encoded.tally.add("skipped for having no token to learn", place)
        return encoded

    def _encode_documents(self, rows: Rows) -> Encoded:
        encoded, end = Encoded(), self.tokenizer.eos_token_id
        for ids, place in zip(self.prompts(rows), rows.places, strict=True):
            if len(ids) == len(self.enclosing_tokens[0]):
                encoded.tally.add("skipped for having no text", place)
            else:
                ids.append(end)
                encoded.add({"input_ids": ids}, 0)
                encoded.rows_used += 1
        return encoded

    def regroup(self, batches: Iterable[Encoded]) -> Iterator[Encoded]:
        """Join the documents and cut them into blocks. The last block may be short.

        Rows that came tokenised are cut, but never joined.
        """
        size = self.settings.max_length
        stream = array("i")
        for documents in batches:
            if isinstance(documents, WholeRows):
                yield documents.blocks()
                continue
            blocks = Encoded(rows_used=documents.rows_used, tally=documents.tally)
            for document in documents.examples:
                stream.extend(cast(Ids, document["input_ids"]))
            whole = len(stream) - len(stream) % size
            for start in range(0, whole, size):
                blocks.add({"input_ids": stream[start : start + size]}, size - 1)
                if len(blocks.examples) == _BLOCKS_AT_ONCE:
                    yield blocks
                    blocks = Encoded()
            stream = stream[whole:]
            yield blocks
        # A single leftover token is dropped: it is an end token with nothing to predict it from.
        if len(stream) > 1:
            yield Encoded([{"input_ids": stream}], [len(stream) - 1])

    def _document_starts(self, example: dict[str, Any]) -> Indices:
        end = self.tokenizer.eos_token_id
        also_starts = self.enclosing_tokens[0] == [end]
        return document_starts(example["input_ids"], end, also_starts=also_starts)

    def _labels(self, example: dict[str, Any]) -> NDArray[np.int32]:
        labels = super()._labels(example)
        if self.by_document:  # A document that is alone has nothing before its first token.
            labels = labels.astype(np.int32)
            labels[self._document_starts(example)] = IGNORED
        return labels

    def count_targets(self, example: dict[str, Any]) -> float:
        return float((self._labels(example)[1:] != IGNORED).sum())

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        batch = super().collate(examples)
        if self.by_document:  # These arrays stay on the host.
            starts = zip(map(self._document_starts, examples), batch["lengths"], strict=True)
            batch["documents"] = np.concatenate([np.diff(own, append=end) for own, end in starts])
            batch["supervised_on_host"] = batch["supervised"].numpy()
        return batch

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        if not self.by_document:
            return super().loss(model, batch)
        run = super().loss if packer_of(model) else self._unpacked_document_loss
        return run(model, batch)._replace(target_count=len(batch["targets"]))

    def _unpacked_document_loss(self, model: Any, batch: Batch) -> LossOutput:
        next_token_loss = next_token_loss_of(model)

        def forward(inputs: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            if next_token_loss is None:
                return self.logits_and_summaries(model, inputs)
            return next_token_loss.body(inputs["input_ids"], use_cache=False).last_hidden_state, {}

        limits = length_limits(self.settings.max_length, self.config)
        values, summaries = run_by_document(forward, batch, limits)
        if next_token_loss is None:
            parts = cross_entropy(values, batch["targets"], reduction="none")
            loss = parts.sum()
        else:
            loss, parts = next_token_loss.with_parts(values, batch["targets"])
        return LossOutput(loss, row_losses=sum_by_row(parts, batch), summaries=summaries)

    def prompts(self, rows: Rows, tally: Tally | None = None) -> Iterator[Ids]:
        for ids in token_ids(self.tokenizer, rows.texts("text"), rows.places):
            ids[:0] = array("i", self.enclosing_tokens[0])
            yield ids

    def decode(self, prompt: list[int], new: list[int]) -> str:
        # Decoded alone, a continuation would lose the space that joins it to the prompt.
        start, whole = super().decode([], prompt), super().decode([], prompt + new)
        return whole.removeprefix(start) if whole.startswith(start) else super().decode([], new)
