"""Embed queries and passages, so that each query is nearest to its own passage."""

import hashlib
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example
from isotrain.data.table import Rows, Table, by_row
from isotrain.data.views import BATCH_ROWS
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.order import Indices
from isotrain.errors import InputError
from isotrain.models.configs import has_class
from isotrain.models.dropout import masks_of_sequences
from isotrain.models.sentence_encoder import MODULES, SentenceEncoder, stored_max_length
from isotrain.models.source import Source
from isotrain.strategies.objective import Coupling, LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.mistakes import Mistakes, RowReader, Scored, figure
from isotrain.workloads.text.tasks.passages import (
    column_to_embed,
    has_pairs,
    negatives_of,
    pair_columns,
    texts_by_row,
)
from isotrain.workloads.text.tasks.predicting import Inputs, PredictingTask
from isotrain.workloads.text.tasks.retrieval import in_batch_loss, retrieve


class Embedding(PredictingTask):
    name = "embedding"
    auto_class = "AutoModel"
    defaults = Defaults(global_batch_size=64, epochs=1, min_steps=30)
    higher_is_better: ClassVar = {
        "loss": False,
        "recall_at_1": True,
        "mrr": True,
        "ndcg_at_10": True,
    }
    _negatives = 0
    """The most that a training row has."""

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        return has_pairs(guesser, config) and (bool(guesser.named) or cls.supports(config))

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        is_bare = all(n.endswith("Model") and "Head" not in n for n in config.architectures or [])
        if is_bare and (Path(config.name_or_path) / MODULES).is_file():
            return True
        return guesser is not None and is_bare and cls.matches_data(guesser, config)

    @classmethod
    def supports(cls, config: Any) -> bool:
        # By its type, because the config of T5's encoder alone says that it has no decoder.
        decodes = has_class(config, "AutoModelForSeq2SeqLM")
        return hasattr(config, "vocab_size") and not (decodes or config.is_encoder_decoder)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        return pair_columns(guesser) if labelled else column_to_embed(guesser)

    @classmethod
    def usual_max_length(cls, model: Source) -> int:
        return min(stored_max_length(model) or cls.default_max_length, 8192)

    def configure(self, model: Source, recipe: Recipe | None) -> None:
        default = self.settings.details.get(
            "scale", Recipe.model_fields["similarity_scale"].default
        )
        scale = recipe.similarity_scale if recipe else default
        self.settings.details = {"scale": scale, "encoder": SentenceEncoder.of(model).model_dump()}

    @cached_property
    def _sentence(self) -> SentenceEncoder:
        return SentenceEncoder(**self.settings.details["encoder"])

    @property
    def recorded_settings(self) -> dict[str, Any]:
        return {"pooling": self._sentence.pooling}

    def usual_learning_rate(self) -> float:
        """A model that embeds well already soon forgets at the rate that suits a new head."""
        return min(super().usual_learning_rate() * 0.4, 2e-5)

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        negatives = [role for role in table.columns if role.startswith("negative")]
        if recipe.global_batch_size == 1 and not negatives:
            raise InputError(
                "A query learns from the other passages of its step, and with one row there are "
                "none. Raise --global-batch-size."
            )
        for rows in table.batches_of(negatives, BATCH_ROWS) if negatives else ():
            self._negatives = max(
                self._negatives, *map(len, map(negatives_of, by_row(rows.columns), rows.places))
            )
        return [f"Pooling: {self._sentence.pooling}."]

    @property
    def dtypes(self) -> dict[str, str]:
        # A row's passages are stored end to end, with the positive first.
        return {"input_ids": "<i4", "passage_input_ids": "<i4", "ends": "<i4"}

    def encoding_key(self, *, training: bool) -> list[Any]:
        return [*super().encoding_key(training=training), self._sentence.model_dump()]

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return self._encode

    def _encode(self, rows: Rows) -> Encoded:
        encoded, texts = Encoded(), texts_by_row(rows)
        places = [place for place, own in zip(rows.places, texts, strict=True) for _ in own]
        prepared = [
            self._sentence.prepared(text, "passage" if number else "query")
            for own in texts
            for number, text in enumerate(own)
        ]
        tokens = self.encode_texts(prepared, places)
        for own, place in zip(texts, rows.places, strict=True):
            (query, *passages), lengths = zip(*(next(tokens) for _ in own), strict=True)
            if not (own[0].strip() and own[1].strip()):
                encoded.tally.add("skipped for having no query or no positive passage", place)
            elif max(lengths) <= self.settings.max_length or self.keep_long_row(
                max(lengths), place, encoded.tally
            ):
                joined = [token for passage in passages for token in passage]
                ends = np.cumsum([*map(len, passages)]).tolist()
                encoded.add({"input_ids": query, "passage_input_ids": joined, "ends": ends}, 1)
                encoded.rows_used += 1
        return encoded

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        passages = [_passages(example) for example in examples]
        keys = np.zeros((len(examples), max(1 + self._negatives, *map(len, passages))), np.int64)
        for row_keys, own in zip(keys, passages, strict=True):
            row_keys[: len(own)] = [*map(_key, own)]
        queries = [[example["input_ids"]] for example in examples]
        return {
            "queries": self._side(queries, slots=1, first_part=0),
            "passages": self._side(passages, slots=keys.shape[1], first_part=1),
            "keys": torch.from_numpy(keys),
            "query_keys": torch.tensor([_key(query) for (query,) in queries]),
        }

    def _side(self, by_row: list[list[Any]], slots: int, first_part: int) -> Batch:
        """The texts of one forward pass, longest first. Short queries aren't padded to passages."""
        texts = [(ids, row, slot) for row, own in enumerate(by_row) for slot, ids in enumerate(own)]
        texts.sort(key=lambda text: -len(text[0]))
        rows, parts = np.array([text[1:] for text in texts]).T
        return self.pad_inputs([{"input_ids": text[0]} for text in texts]) | {
            "sequences": np.stack([rows, parts + first_part]),
            "slots": torch.from_numpy(rows * slots + parts),
        }

    def _embed(self, model: Any, batch: Batch, device: torch.device | None = None) -> Tensor:
        states = logits_of(model, batch, device)
        return self._sentence.pooled(states, batch["attention_mask"].to(device))

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        def embed(side: Batch, count: int) -> Tensor:
            with masks_of_sequences(*side["sequences"]):
                vectors = self._embed(model, side)
            return vectors.new_zeros(count, vectors.shape[1]).index_copy(0, side["slots"], vectors)

        keys = batch["keys"]
        passages = embed(batch["passages"], keys.numel())
        queries, zero = embed(batch["queries"], len(keys)), passages.new_zeros(())
        if model.training:
            passages = passages.unflatten(0, keys.shape)
            return LossOutput(
                zero, summaries={"queries": queries, "passages": passages, "keys": keys}
            )
        filled = batch["passages"]["slots"]
        outputs = {"passages": passages[filled], "passage_keys": keys.flatten()[filled]}
        outputs |= {"queries": queries, "query_keys": batch["query_keys"], "positives": keys[:, 0]}
        outputs |= {"row_keys": keys[keys != 0], "row_sizes": (keys != 0).sum(1)}
        return LossOutput(zero, outputs=outputs)

    @property
    def coupling(self) -> Coupling:
        return Coupling(partial(in_batch_loss, self.settings.details["scale"]))

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        return retrieve(evaluation.outputs, self.settings.details["scale"]).scores()

    def mistakes(self, scored: Scored) -> Mistakes:
        """The first row of each query whose nearest passage is not one of its own."""
        outputs = scored.evaluation.outputs
        found = retrieve(outputs, self.settings.details["scale"])
        wrong = (found.ranks > 1).numpy()
        examples = _first_in_data(found.asked.numpy(), scored.rows)[1][wrong]
        ranks, losses = found.ranks.numpy()[wrong], found.losses.numpy()[examples]

        sizes = outputs["row_sizes"].numpy()
        holders = np.repeat(scored.rows, sizes)
        slots = np.arange(len(holders)) - np.repeat(sizes.cumsum() - sizes, sizes)
        keys, firsts = _first_in_data(outputs["row_keys"].numpy(), holders)
        rivals = firsts[np.searchsorted(keys, found.rivals.numpy()[wrong])]
        similarities = found.similarities.numpy()[wrong]

        def describe(position: int, read: RowReader) -> dict[str, Any]:
            _, *passages = texts_by_row(read(int(holders[rivals[position]])))[0]
            return {
                "prediction": passages[slots[rivals[position]]],
                "score": figure(similarities[position, 0]),
                "positive_score": figure(similarities[position, 1]),
                "rank": int(ranks[position]),
                "loss": figure(losses[position]),
            }

        types = {"prediction": pa.string(), "score": pa.float64(), "positive_score": pa.float64()}
        types |= {"rank": pa.int64(), "loss": pa.float64()}
        rows = scored.rows[examples]
        among = f"{len(wrong):,} distinct {'query' if len(wrong) == 1 else 'queries'}"
        return Mistakes(rows, [ranks, losses], types, describe, holders[rivals], among=among)

    def describe_example(self, example: dict[str, Any]) -> str:
        query, positive, *negatives = (
            self.tokenizer.decode(ids.tolist())
            for ids in (example["input_ids"], *_passages(example))
        )
        return "".join([f"{query} -> ⟦{positive}⟧", *(f", and not {each}" for each in negatives)])

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._sentence.save(folder, self.config.hidden_size, self.settings.max_length)

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"embedding": pa.list_(pa.float32())}

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        (role,) = rows.columns
        kind = role if role in ("query", "text") else "passage"
        texts = [self._sentence.prepared(text, kind) for text in rows.texts(role)]
        return self.inputs_from_texts(texts, rows.places)

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        vectors = self._embed(model, self.pad_inputs(examples), model.device)
        return [{"embedding": row} for row in vectors.cpu().double().numpy().round(8).tolist()]


def _passages(example: Mapping[str, Any]) -> list[Any]:
    return np.split(example["passage_input_ids"], example["ends"][:-1])


def _first_in_data(keys: Indices, rows: Indices) -> tuple[Indices, Indices]:
    """The distinct keys, and for each, the position of its copy with the lowest row."""
    order = rows.argsort(kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return distinct, order[firsts]


def _key(ids: Any) -> int:
    """Equal for copies of a text. It is never 0, which marks an empty slot."""
    return int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=7).digest()) + 1
