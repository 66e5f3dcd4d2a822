"""Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290).

The model learns to raise the chosen answer's probability against the rejected one's, each relative
to what the starting model gave it. Those references are computed once, by `workloads.reference`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded
from isotrain.data.table import Rows, Table, by_row
from isotrain.engine.evaluation import Evaluation
from isotrain.errors import InputError
from isotrain.models.dropout import masks_of_sequences
from isotrain.models.fast import next_token_loss_of, packer_of
from isotrain.models.fast.pack import token_places
from isotrain.models.source import Source
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.chat.conversations import Chat
from isotrain.workloads.text.chat.examples import make_examples
from isotrain.workloads.text.chat.pairs import as_turns, read_pair, why_unusable
from isotrain.workloads.text.tasks import chat_columns
from isotrain.workloads.text.tasks.batches import Batch
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored, figure
from isotrain.workloads.text.tasks.preferences import offers_pairs
from isotrain.workloads.text.tasks.sft import SupervisedFineTuning, count_phrases

_SIDES = ("chosen", "rejected")


class PreferenceTuning(SupervisedFineTuning):
    name = "dpo"
    defaults = Defaults(global_batch_size=16, epochs=1)
    needs_reference = True
    takes_tokens = False
    higher_is_better: ClassVar = {"loss": False, "reward_accuracy": True, "reward_margin": True}

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        return bool(guesser.named.keys() & {*_SIDES}) or offers_pairs(guesser)

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        return False  # A model from elsewhere doesn't say which model it started from.

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        return chat_columns.choose_pairs(guesser, labelled=labelled)

    def configure(self, model: Source, recipe: Recipe | None) -> None:
        if recipe is None:
            return
        if recipe.from_scratch:
            raise InputError(
                "dpo keeps a model close to the one that it starts from, so that one must be "
                "trained already. Drop --from-scratch."
            )
        self.settings.details = {"beta": recipe.dpo_beta}

    def usual_learning_rate(self) -> float:
        """For a large model, this is the paper's 1e-6."""
        return super().usual_learning_rate() / 10

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        notices = super().scan_data(table, recipe)
        rates = self.config.get_text_config().to_dict().items()
        if recipe.lora_dropout or any(_is_dropout(name, rate) for name, rate in rates):
            notices.append(
                "The model trains with dropout and its reference is computed without, so the "
                "training loss is noisy, and doesn't start at 0.693. Evaluation has no dropout."
            )
        return notices

    @property
    def dtypes(self) -> dict[str, str]:
        return {"chosen_input_ids": "<i4", "rejected_input_ids": "<i4", "prompt_length": "<i4"}

    def _encode(self, rows: Rows, *, padded: bool) -> Encoded:
        encoded = Encoded()
        for row, place in zip(by_row(rows.columns), rows.places, strict=True):
            chats = read_pair(row, place, padded=padded)
            if reason := why_unusable(*chats):
                encoded.tally.add(f"skipped {reason}", place)
            else:
                self._add_pair(chats, place, encoded)
        return encoded

    def _add_pair(self, chats: tuple[Chat, Chat], place: str, encoded: Encoded) -> None:
        """A long pair loses the ends of its answers, so that both keep the whole prompt."""
        limit, tally, sides, notes = self.settings.max_length, encoded.tally, [], []
        for chat in chats:
            last_only = replace(chat, answers=chat.answers[-1:])
            [example], left_out = make_examples(self._template, last_only, limit)
            sides.append(example.ids)
            notes += [*chat.left_out, *left_out]
        (chosen, rejected), longest = sides, max(map(len, sides))
        prompt_length = example.learnt.index(1)
        if chosen == rejected:
            tally.add("skipped for having the same answer twice", place)
        elif chosen[:limit] == rejected[:limit] and self.settings.overlong == "truncate":
            lack = "no answer" if prompt_length >= limit else "no difference between the answers"
            tally.add(f"skipped for having {lack} within --max-length {limit}", place)
        elif longest <= limit or self.keep_long_row(longest, place, tally):
            pair = {"chosen_input_ids": chosen[:limit], "rejected_input_ids": rejected[:limit]}
            encoded.add({**pair, "prompt_length": [prompt_length]}, 1)
            encoded.rows_used += 1
            count_phrases(tally, notes, place)

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        """Each pair becomes two consecutive sequences, with the chosen one first."""
        self._require_causal()
        ids = [example[f"{side}_input_ids"] for example in examples for side in _SIDES]
        batch = self.pad_inputs([{"input_ids": each} for each in ids])
        lengths, columns = batch["lengths"], np.arange(batch["input_ids"].shape[1])
        prompts = np.repeat([example["prompt_length"][0] for example in examples], 2)
        # The packed path computes a prompt once, for the chosen sequence.
        batch["shared"] = prompts * (np.arange(len(ids)) % 2)
        predicts = (columns >= prompts[:, None] - 1) & (columns < lengths[:, None] - 1)
        supervised = torch.from_numpy(np.flatnonzero(predicts))
        packed = token_places(lengths, batch["shared"])[predicts]
        batch |= {
            "targets": batch["input_ids"].flatten()[supervised + 1],
            "supervised": supervised,
            "supervised_when_packed": torch.from_numpy(packed),
        }
        if "reference" in examples[0]:
            batch["reference"] = torch.from_numpy(np.stack([e["reference"] for e in examples]))
        return batch

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        ids = batch["input_ids"]
        # A pair's sequences have the same dropout masks, and so agree on their prompt.
        with masks_of_sequences(np.arange(len(ids)) // 2, np.zeros(len(ids), np.int64)):
            each, by_sequence = self._token_losses(model, batch)
        padded = each.new_zeros(ids.numel()).index_copy(0, batch["supervised"], each)
        log_probabilities = -padded.view(-1, 2, ids.shape[1]).sum(2)
        if "reference" not in batch:
            return LossOutput(each.new_zeros(()), outputs={"reference": log_probabilities})
        rewards = self.settings.details["beta"] * (log_probabilities - batch["reference"])
        losses = -logsigmoid(rewards[:, 0] - rewards[:, 1])
        if model.training:
            summaries = {name: sums[0::2] + sums[1::2] for name, sums in by_sequence.items()}
            return LossOutput(losses.sum(), row_losses=losses.detach(), summaries=summaries)
        return LossOutput(losses.sum(), outputs={"rewards": rewards}, row_losses=losses)

    def _token_losses(self, model: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The negative log-probability of each token of the answers, and any summaries."""
        ids, targets, supervised = batch["input_ids"], batch["targets"], batch["supervised"]
        next_token_loss, packer = next_token_loss_of(model), packer_of(model)
        if next_token_loss is None:
            logits, summaries = self.logits_and_summaries(model, batch)
            logits = logits.flatten(0, 1).index_select(0, supervised)
            return cross_entropy(logits, targets, reduction="none"), summaries
        if packer is None:
            states = next_token_loss.body(input_ids=ids, use_cache=False).last_hidden_state
            states = states.flatten(0, 1).index_select(0, supervised)
        else:
            states = packer.hidden_states(batch).index_select(0, batch["supervised_when_packed"])
        return next_token_loss.each(states, targets), {}

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        chosen, rejected = evaluation.outputs["rewards"].double().unbind(1)
        return {
            "reward_accuracy": float((chosen > rejected).double().mean()),
            "reward_margin": float((chosen - rejected).mean()),
            "chosen_reward": float(chosen.mean()),
            "rejected_reward": float(rejected.mean()),
        }

    def mistakes(self, scored: Scored) -> Mistakes:
        chosen, rejected = scored.evaluation.outputs["rewards"].double().numpy().T
        wrong = ~(chosen > rejected)
        rows = scored.rows[wrong]
        columns = {"chosen_reward": chosen[wrong], "rejected_reward": rejected[wrong]}
        columns["loss"] = scored.losses[rows]
        return Mistakes(
            rows,
            [columns["loss"]],
            dict.fromkeys(columns, pa.float64()),
            lambda position, _: {name: figure(each[position]) for name, each in columns.items()},
        )

    def describe_example(self, example: dict[str, Any]) -> str:
        start, decode = example["prompt_length"][0], self.tokenizer.decode
        prompt = decode(example["chosen_input_ids"][:start].tolist())
        good, bad = (decode(example[f"{side}_input_ids"][start:].tolist()) for side in _SIDES)
        return f"{prompt}⟦{good}⟧\nrather than\n⟦{bad}⟧"

    def chats(self, rows: Rows, *, padded: bool = False) -> Iterator[Chat]:
        if "chosen" in rows.columns:
            pairs = zip(by_row(rows.columns), rows.places, strict=True)
            return (read_pair(row, place, padded=padded)[0] for row, place in pairs)
        columns = rows.columns | {"prompt": list(map(as_turns, rows.columns["prompt"]))}
        return super().chats(Rows(columns, rows.places), padded=padded)


def _is_dropout(name: str, rate: object) -> bool:
    of_heads = name.startswith(("summary_", "classifier_"))
    named = name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate"))
    return named and not of_heads and isinstance(rate, float) and rate > 0
