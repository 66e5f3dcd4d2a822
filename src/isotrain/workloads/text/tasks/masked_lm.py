"""Restore hidden tokens of a document, as BERT is pre-trained to do (Devlin et al., 2019)."""

from collections.abc import Iterator
from functools import cached_property
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from isotrain.config.commands import Generation
from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.table import Rows, Table
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.feed import to_device
from isotrain.errors import InputError
from isotrain.models.configs import has_class
from isotrain.models.fast import packer_of
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.tasks.base import Encoder, TaskSettings
from isotrain.workloads.text.tasks.batches import Batch, logits_of, perplexity, sum_by_row
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.predicting import Inputs, PredictingTask
from isotrain.workloads.text.tasks.token_columns import IDS, language_columns, unless_tokenised
from isotrain.workloads.text.tasks.token_rows import read_token_rows, without_enclosing
from isotrain.workloads.text.tokenizing import token_ids

_CHOSEN_SHARE = 0.15
_MASKED_SHARE, _REPLACED_SHARE = 0.8, 0.1
"""Of the chosen tokens. The rest stay as they are."""


class MaskedLanguageModel(PredictingTask):
    name = "masked-lm"
    auto_class = "AutoModelForMaskedLM"
    defaults = Defaults(global_batch_size=32, epochs=3, min_steps=100)
    higher_is_better: ClassVar = {"loss": False, "perplexity": False}
    cuts_texts = True
    takes_tokens = True

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        if tokenizer.mask_token is None:
            raise InputError("The tokenizer has no mask token. Use another --tokenizer.")
        super().__init__(settings, config, tokenizer)

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        # Beside any other column, or for a classifier, a label has more likely gone missing.
        others = set(guesser.table.columns) - {*guesser.of_kind("identifier")}
        has_head = any(name.endswith("Classification") for name in config.architectures or [])
        only_text = len(guesser.table.columns) == 1 or others == {
            guesser.by_name("text", TEXT_NAMES)
        }
        return only_text and cls.supports(config) and not has_head

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        names = config.architectures or []
        return cls.supports(config) and any(n.endswith(("MaskedLM", "PreTraining")) for n in names)

    @classmethod
    def supports(cls, config: Any) -> bool:
        decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
        return has_class(config, cls.auto_class) and not decodes

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        def text() -> dict[str, str]:
            return {"text": guesser.require("text", TEXT_NAMES, "text")}

        columns = unless_tokenised(guesser, text, labelled=labelled) or language_columns(guesser)
        if "labels" in columns:
            raise InputError(
                f"{guesser.table.name} has labels for its tokens, and masked-lm hides tokens "
                "itself, anew in each epoch. Give rows in which nothing is hidden yet, with "
                f"--ignore-columns {columns['labels']}."
            )
        return columns

    def usual_learning_rate(self) -> float:
        """The head is trained already, and a small model forgets at the rate for a new one."""
        return min(super().usual_learning_rate(), 1e-4)

    @property
    def dtypes(self) -> dict[str, str]:
        return {"input_ids": "<i4"}

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return self._encode

    def _encode(self, rows: Rows) -> Encoded:
        encoded = Encoded()
        split = self._token_pieces(rows, encoded.tally) if IDS in rows.columns else None
        for pieces, place in zip(split or self._pieces(rows), rows.places, strict=True):
            counts = [_chosen_count(len(self._maskable(piece))) for piece in pieces]
            if not any(counts):
                encoded.tally.add("skipped for having no text", place)
            for piece, count in zip(pieces, counts, strict=True):
                if count:
                    encoded.add({"input_ids": piece.tolist()}, count)
            encoded.rows_used += any(counts)
        return encoded

    def _pieces(self, rows: Rows) -> Iterator[list[NDArray[np.int64]]]:
        before, after = self.enclosing_tokens
        for ids in token_ids(self.tokenizer, rows.texts("text"), rows.places):
            yield self._split(before, ids, after)

    def _token_pieces(self, rows: Rows, tally: Tally) -> Iterator[list[NDArray[np.int64]]]:
        for row, place in read_token_rows(self, rows, tally):
            if self.tokenizer.mask_token_id in row[IDS]:
                tally.add(f"with a {self.tokenizer.mask_token} already, which is not learnt", place)
            yield self._split(*without_enclosing(row[IDS], *self.enclosing_tokens))

    def _split(self, *document: ArrayLike) -> list[NDArray[np.int64]]:
        """A document in as few parts of equal length as fit, each between its enclosing tokens."""
        before, ids, after = (np.array(each, np.int64) for each in document)
        room = self.settings.max_length - len(before) - len(after)
        parts = np.array_split(ids, max(1, -(-len(ids) // room)))
        return [np.concatenate([before, part, after]) for part in parts]

    @cached_property
    def _special_ids(self) -> NDArray[np.int64]:
        return np.array(self.tokenizer.all_special_ids)

    def _maskable(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        return np.flatnonzero((ids[:, None] != self._special_ids).all(1))

    def _corrupted(self, example: dict[str, Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The model's input, and the positions whose tokens it must restore."""
        generator, ids = np.random.default_rng(example["seed"]), example["input_ids"].copy()
        maskable = self._maskable(ids)
        chosen = np.sort(generator.permutation(maskable)[: _chosen_count(len(maskable))])
        luck = generator.random(len(chosen))
        others = generator.integers(self._vocabulary_size, size=len(chosen))
        changed = np.where(luck < _MASKED_SHARE, self.tokenizer.mask_token_id, others)
        ids[chosen] = np.where(luck < _MASKED_SHARE + _REPLACED_SHARE, changed, ids[chosen])
        return ids, chosen

    @cached_property
    def _vocabulary_size(self) -> int:
        return int(min(len(self.tokenizer), self.config.get_text_config().vocab_size))

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        inputs, chosen = zip(*map(self._corrupted, examples), strict=True)
        targets = [each["input_ids"][own] for each, own in zip(examples, chosen, strict=True)]
        return self._batch(inputs, chosen) | {
            "targets": torch.from_numpy(np.concatenate(targets)).long()
        }

    def _batch(self, inputs: Any, chosen: Any) -> Batch:
        batch = self.pad_inputs([{"input_ids": ids} for ids in inputs])
        rows, columns = (
            np.repeat(np.arange(len(inputs)), [*map(len, chosen)]),
            np.concatenate(chosen),
        )
        starts = np.cumsum(batch["lengths"]) - batch["lengths"]
        return batch | {
            "supervised": torch.from_numpy(rows * batch["lengths"].max() + columns),
            "supervised_when_packed": torch.from_numpy(starts[rows] + columns),
        }

    def _logits(self, model: Any, batch: Batch) -> Tensor:
        if packer := packer_of(model):
            return packer.logits_at(batch, batch["supervised_when_packed"]).float()
        return logits_of(model, batch).flatten(0, 1).index_select(0, batch["supervised"])

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        losses = cross_entropy(self._logits(model, batch), batch["targets"], reduction="none")
        return LossOutput(losses.sum(), row_losses=sum_by_row(losses, batch))

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        return perplexity(evaluation)

    def describe_example(self, example: dict[str, Any]) -> str:
        text = self.tokenizer.decode(example["input_ids"].tolist())
        return f"⟦{text}⟧ (each epoch hides another {_CHOSEN_SHARE:.0%} of the tokens)"

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"prediction": pa.string(), "scores": pa.list_(pa.float64())}

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        inputs = Inputs([], [], Tally())
        for row, (pieces, place) in enumerate(zip(self._pieces(rows), rows.places, strict=True)):
            masked = [piece for piece in pieces if self.tokenizer.mask_token_id in piece]
            if not masked:
                inputs.tally.add(f"with no {self.tokenizer.mask_token} to fill in", place)
            inputs.examples.extend({"input_ids": piece.tolist()} for piece in masked)
            inputs.rows.extend([row] * len(masked))
        return inputs

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        inputs = [np.array(example["input_ids"]) for example in examples]
        chosen = [np.flatnonzero(ids == self.tokenizer.mask_token_id) for ids in inputs]
        batch = to_device(self._batch(inputs, chosen), model.device)
        scores, tokens = self._logits(model, batch).softmax(-1).max(-1)
        found = zip(tokens.tolist(), scores.tolist(), strict=True)
        return [[next(found) for _ in own] for own in chosen]

    def answers(self, rows: Rows, results: list[list[Any]]) -> list[dict[str, Any]]:
        answers = []
        for text, parts in zip(rows.texts("text"), results, strict=True):
            found = [pair for part in parts for pair in part]
            words = [
                self.tokenizer.decode([token]).strip().removeprefix("##") for token, _ in found
            ]
            around = text.split(self.tokenizer.mask_token)
            filled = "".join(a + b for a, b in zip_longest(around, words, fillvalue=""))
            answers.append({"prediction": filled, "scores": [round(p, 6) for _, p in found]})
        return answers


def _chosen_count(maskable: int) -> int:
    """It is fixed for each row, so that a step's number of targets is known beforehand."""
    return maskable and max(1, round(_CHOSEN_SHARE * maskable))
