"""The base of causal-lm and sft: the next-token loss, and text generation."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Example, Tally
from isotrain.data.table import Rows, Table
from isotrain.engine.evaluation import Evaluation
from isotrain.errors import InputError
from isotrain.models.configs import has_class, position_limit
from isotrain.models.experts import (
    asks_for_balance,
    balance_coefficient,
    balance_loss,
    balance_summaries,
)
from isotrain.models.fast import next_token_loss_of, packer_of
from isotrain.strategies.objective import Coupling, LossOutput
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.batches import (
    IGNORED,
    Batch,
    logits_of,
    pad,
    perplexity,
    sum_by_row,
    token_losses,
)
from isotrain.workloads.text.tasks.predicting import Inputs, PredictingTask
from isotrain.workloads.text.tokenizing import Ids

_LOOKING_AHEAD = {"is_causal": (False,), "use_bidirectional_attention": (True, "all")}


class GenerativeTask(PredictingTask):
    auto_class = "AutoModelForCausalLM"
    higher_is_better: ClassVar = {"loss": False, "perplexity": False}
    generated_columns = ("prediction",)
    default_new_tokens: ClassVar[int]

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        if tokenizer.eos_token is None:
            tokenizer.eos_token = tokenizer.sep_token
        if tokenizer.eos_token is None:
            raise InputError("The tokenizer has no end token. Use another --tokenizer.")
        super().__init__(settings, config, tokenizer)

    @classmethod
    def supports(cls, config: Any) -> bool:
        # BERT has a causal-LM class too, but by default its tokens attend to later ones.
        looks_ahead = has_class(config, "AutoModelForMaskedLM")
        return (
            has_class(config, cls.auto_class)
            and not config.is_encoder_decoder
            and (not looks_ahead or getattr(config, "is_decoder", False))
        )

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        self._require_causal()
        if not (weight := balance_coefficient(self.config)):
            return []
        if self.coupling:
            return [f"The loss includes the experts' balance loss, with a weight of {weight:g}."]
        return [
            "The experts' balance loss is off, as it is in transformers. To add it with the "
            f"config's weight of {weight:g}, set output_router_logits to true in config.json."
        ]

    @property
    def coupling(self) -> Coupling | None:
        if not asks_for_balance(self.config):
            return None
        return Coupling(partial(balance_loss, balance_coefficient(self.config)), "balance_loss")

    def logits_and_summaries(self, model: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The plain path's logits, and what `coupling` needs of each sequence."""
        # No mask is needed: padding is on the right, and tokens attend only to earlier ones.
        inputs = {"input_ids": batch["input_ids"]}
        if not (self.coupling and model.training):
            return logits_of(model, inputs), {}
        output = model(**inputs, use_cache=False, output_router_logits=True)
        summaries = balance_summaries(self.config, output.router_logits, batch["attention_mask"])
        return output.logits.float(), summaries

    def _require_causal(self) -> None:
        config = self.config.get_text_config()
        for name, looking_ahead in _LOOKING_AHEAD.items():
            if (value := getattr(config, name, None)) in looking_ahead:
                raise InputError(
                    f"The model's config sets {name} to {json.dumps(value)}, so each token would "
                    "see the tokens that it must predict. Choose a causal language model, or "
                    "remove that setting from config.json."
                )

    @property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        self._require_causal()  # `evaluate` doesn't scan its data.
        next_tokens = [np.append(self._labels(example)[1:], IGNORED) for example in examples]
        padded, packed = pad(next_tokens, IGNORED).flatten(), np.concatenate(next_tokens)
        supervised = (padded != IGNORED).nonzero()[:, 0]
        return self.pad_inputs(examples) | {
            "targets": padded[supervised],
            "supervised": supervised,
            "supervised_when_packed": torch.from_numpy(np.flatnonzero(packed != IGNORED)),
        }

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        ids = batch["input_ids"]
        next_token_loss, packer = next_token_loss_of(model), packer_of(model)
        if next_token_loss is None:
            targets = batch["targets"].new_full((ids.numel(),), IGNORED)
            targets.index_copy_(0, batch["supervised"], batch["targets"])
            logits, summaries = self.logits_and_summaries(model, batch)
            loss, each = token_losses(logits, targets)
            return LossOutput(loss, row_losses=each, summaries=summaries)
        if packer is None:
            states = next_token_loss.body(input_ids=ids, use_cache=False).last_hidden_state
            states = states.flatten(0, 1).index_select(0, batch["supervised"])
        else:
            states = packer.hidden_states(batch).index_select(0, batch["supervised_when_packed"])
        loss, parts = next_token_loss.with_parts(states, batch["targets"])
        return LossOutput(loss, row_losses=sum_by_row(parts, batch))

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        return perplexity(evaluation)

    def describe_example(self, example: dict[str, Any]) -> str:
        supervised = [False, *(self._labels(example)[1:] != IGNORED).tolist()]
        marked = zip(example["input_ids"].tolist(), supervised, strict=True)
        return "".join(
            ("⟦{}⟧" if counts else "{}").format(self.tokenizer.decode([token for token, _ in run]))
            for counts, run in groupby(marked, key=lambda pair: pair[1])
        )

    def _labels(self, example: dict[str, Any]) -> NDArray[np.int32]:
        labels: NDArray[np.int32] = example.get("labels", example["input_ids"])
        return labels

    def adjust_for_export(self, model: Any) -> None:
        from isotrain.models.generation import stop_ids_of

        generation = model.generation_config
        try:
            generation.validate(strict=True)
        except ValueError:  # transformers loads contradictory settings, but won't save them.
            tokens = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id")}
            generation = model.generation_config = type(generation)(**tokens)
        known = stop_ids_of(generation)
        generation.eos_token_id = list(dict.fromkeys([*self.stop_ids, *known]))
        generation.pad_token_id = self.tokenizer.pad_token_id

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"prediction": pa.string()}

    def resolve_generation(self, generation: Generation) -> Generation:
        generation, limit = super().resolve_generation(generation), self._context_length
        wanted = generation.max_new_tokens or min(self.default_new_tokens, limit // 2)
        if wanted >= limit:
            raise InputError(
                f"--max-new-tokens {wanted} leaves no room for a prompt: the model takes {limit} "
                "tokens in all. Lower it."
            )
        return generation.model_copy(update={"max_new_tokens": wanted})

    @property
    def _context_length(self) -> int:
        return position_limit(self.config) or 1 << 30

    @abstractmethod
    def prompts(self, rows: Rows, tally: Tally | None = None) -> Iterator[Ids]:
        """Tokenise each row's prompt. What it leaves out of the row goes into `tally`."""

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        room = self._context_length - (generation.max_new_tokens or 0)
        inputs = Inputs([], list(range(len(rows))), Tally())
        for ids, place in zip(self.prompts(rows, inputs.tally), rows.places, strict=True):
            if len(ids) > room and self.settings.overlong == "error":
                raise InputError(
                    f"{place}: the prompt has {len(ids):,} tokens, and the model has room for "
                    f"{room}. Lower --max-new-tokens, or set --overlong truncate."
                )
            if len(ids) > room:
                inputs.tally.add(f"cut to the last {room} tokens, to leave room to answer", place)
            start = self.tokenizer.bos_token_id
            empty = [self.tokenizer.eos_token_id if start is None else start]
            inputs.examples.append({"input_ids": ids[-room:].tolist() or empty})
        return inputs

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        from isotrain.models.generation import generate

        prompts: list[Any] = [example["input_ids"] for example in examples]
        continuations = generate(model, self.tokenizer, prompts, seeds, generation)
        return [
            {"prediction": self.decode(prompt, new)}
            for prompt, new in zip(prompts, continuations, strict=True)
        ]

    def decode(self, prompt: list[int], new: list[int]) -> str:
        return str(self.tokenizer.decode(new))
