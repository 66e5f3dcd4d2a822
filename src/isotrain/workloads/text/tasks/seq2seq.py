"""Write a target text for each source text, with an encoder-decoder model."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example
from isotrain.data.table import Rows, Table
from isotrain.engine.evaluation import Evaluation
from isotrain.errors import InputError
from isotrain.models.configs import has_class, position_limit
from isotrain.models.experts import asks_for_balance
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import IGNORED, Batch, logits_of, pad, token_losses
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.overlap import SCORES, overlap
from isotrain.workloads.text.tasks.predicting import Inputs, PredictingTask
from isotrain.workloads.text.tasks.sequence import label_column
from isotrain.workloads.text.tokenizing import WINDOW_CHARACTERS

_SOURCE_NAMES = ("source", "src", "input", "input_text", "prompt", "article", "question")
_TARGET_NAMES = (
    *("target", "tgt", "output", "target_text", "completion", "summary", "highlights", "answer"),
)


class SequenceToSequence(PredictingTask):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    defaults = Defaults(global_batch_size=32, epochs=3, min_steps=100)
    higher_is_better: ClassVar = {"loss": False, "exact_match": True, "rouge_l": True}
    generated_columns = ("prediction",)
    has_answers = True
    _loss_generates = True

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        if guesser.named:
            return bool(guesser.named.keys() & {"source", "target"})
        target = guesser.by_name("target", _TARGET_NAMES)
        if target is None or not cls.supports(config):
            return False
        # Targets that repeat, or that stand beside a label, are for a classifier.
        label, values = label_column(guesser, config), list(map(str, guesser.samples[target]))
        varied = guesser.kinds[target] != "category" and len(set(values)) > 0.75 * len(values)
        return label is None or (label == target and varied)

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        endings = ("ConditionalGeneration", "MTModel", "EncoderDecoderModel")
        return cls.supports(config) and any(n.endswith(endings) for n in config.architectures or [])

    @classmethod
    def supports(cls, config: Any) -> bool:
        return has_class(config, cls.auto_class) and bool(config.is_encoder_decoder)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        target = guesser.by_name("target", _TARGET_NAMES)
        source = (None if labelled else guesser.named.get("text")) or guesser.require(
            "source", (*_SOURCE_NAMES, *TEXT_NAMES), "text", [target] if target else []
        )
        if not labelled:
            return {"source": source}
        return {
            "source": source,
            "target": target or guesser.require("target", (), "text", [source]),
        }

    def usual_learning_rate(self) -> float:
        """T5's weights are far larger than other models', so they need larger steps."""
        return 3e-4 if "t5" in self.config.model_type else super().usual_learning_rate()

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        if asks_for_balance(self.config):
            raise InputError(
                "The model's config asks for its routers' losses, which isotrain can't compute for "
                "an encoder-decoder. To train without them, set output_router_logits to false."
            )
        return []

    @property
    def dtypes(self) -> dict[str, str]:
        # Scores compare with the target's own text, which its tokens may not give back.
        return {"input_ids": "<i4", "target_input_ids": "<i4", "_target": "<u1"}

    def encoding_key(self, *, training: bool) -> list[Any]:
        languages = [getattr(self.tokenizer, name, None) for name in ("src_lang", "tgt_lang")]
        return [*super().encoding_key(training=training), languages]

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        if hasattr(self.tokenizer, "tgt_lang") and not self.tokenizer.tgt_lang:
            raise InputError(
                "This tokenizer marks each text's language. Set src_lang and tgt_lang in "
                "tokenizer_config.json, in a copy of the model."
            )
        return self._encode

    def _encode(self, rows: Rows) -> Encoded:
        encoded, limit = Encoded(), self.settings.max_length
        sources, targets = rows.texts("source"), rows.texts("target")
        tokens = self.encode_texts(sources, rows.places)
        for (ids, length), target, place in zip(tokens, targets, rows.places, strict=True):
            wanted = self._target_ids(target, self.counted + 1)
            if not target.strip():
                encoded.tally.add("skipped for having no target", place)
            elif (length := max(length, len(wanted))) <= limit or self.keep_long_row(
                length, place, encoded.tally
            ):
                wanted = wanted if len(wanted) <= limit else self._target_ids(target, limit)
                if self.tokenizer.unk_token_id in wanted:
                    encoded.tally.add(
                        "with a character in the target that the model can't write", place
                    )
                example: Example = {"input_ids": ids, "target_input_ids": wanted}
                encoded.add(example | {"_target": target.encode()}, len(wanted))
                encoded.rows_used += 1
        return encoded

    def _target_ids(self, target: str, most: int) -> list[int]:
        start = target[:WINDOW_CHARACTERS]  # Far more than a model writes, and it bounds memory.
        return list(
            self.tokenizer(text_target=start, truncation=True, max_length=most)["input_ids"]
        )

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        batch = self.pad_inputs(examples)
        batch["labels"] = pad([example["target_input_ids"] for example in examples], IGNORED)
        if not examples[0]["training"]:
            batch["prompts"] = [example["input_ids"].tolist() for example in examples]
            batch["texts"] = [example["_target"].tobytes().decode() for example in examples]
        return batch

    def trial_batch(self, rows: Sequence[int]) -> Batch:
        batch = super().trial_batch(rows)
        return batch | {"decoder_input_ids": batch["input_ids"]}

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        labels = batch["labels"]
        logits = logits_of(model, batch | {"decoder_input_ids": self._shifted(model, labels)})
        loss, row_losses = token_losses(logits, labels)
        if model.training or not self._loss_generates:
            return LossOutput(loss, row_losses=row_losses)
        prompts = batch["prompts"]
        written = self._write(
            model, prompts, [0] * len(prompts), self.resolve_generation(Generation())
        )
        scores = torch.tensor([*map(overlap, written, batch["texts"])], dtype=torch.float64)
        return LossOutput(loss, outputs={"scores": scores}, row_losses=row_losses)

    def _shifted(self, model: Any, labels: Tensor) -> Tensor:
        """The decoder's input. Most models say how they want it, and mBART's way is its own."""
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = model.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        shifted = labels.masked_fill(labels == IGNORED, self.tokenizer.pad_token_id).roll(1, 1)
        shifted[:, 0] = self.config.decoder_start_token_id
        return shifted

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        if not self._loss_generates:
            return {}
        scores = evaluation.outputs["scores"][evaluation.rows.argsort()].mean(0).tolist()
        return dict(zip(SCORES, scores, strict=True))

    def expect_generation(self) -> None:
        self._loss_generates = False

    def references(self, table: Table, rows: Rows) -> list[str | None]:
        return [*rows.texts("target")]

    def describe_example(self, example: dict[str, Any]) -> str:
        source, target = (
            self.tokenizer.decode(example[name].tolist()) for name in [*self.dtypes][:2]
        )
        return f"{source} -> ⟦{target}⟧"

    def adjust_for_export(self, model: Any) -> None:
        """Without this, transformers stops after 20 tokens."""
        model.generation_config.max_new_tokens = self.resolve_generation(
            Generation()
        ).max_new_tokens

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"prediction": pa.string()}

    def resolve_generation(self, generation: Generation) -> Generation:
        generation = super().resolve_generation(generation)
        room = (position_limit(self.config) or 1 << 30) - 1
        wanted = generation.max_new_tokens or min(self.settings.max_length, room)
        if wanted > room:
            raise InputError(
                f"--max-new-tokens is {wanted}, and the model writes {room}. Lower it."
            )
        return generation.model_copy(update={"max_new_tokens": wanted})

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        return self.inputs_from_texts(rows.texts("source"), rows.places)

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        prompts = [example["input_ids"] for example in examples]
        return [{"prediction": text} for text in self._write(model, prompts, seeds, generation)]

    def _write(
        self, model: Any, prompts: Any, seeds: list[int], generation: Generation
    ) -> list[str]:
        from isotrain.models.generation import generate

        written = generate(model, self.tokenizer, prompts, seeds, generation)
        return [self.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]
