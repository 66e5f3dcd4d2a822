"""Decide which tokens' embeddings are new or untrained, so that training learns them."""

from dataclasses import dataclass, field
from typing import Any

from isotrain.config.recipe import ModelChoice
from isotrain.errors import InputError, counted
from isotrain.models.loading_report import listed
from isotrain.models.source import Source, load_tokenizer
from isotrain.models.tokens import are_tied, embedding_tables, untrained_rows


@dataclass(frozen=True)
class AddedTokens:
    ids: set[int] = field(default_factory=set)
    """The tokens that the run's tokenizer has, and the model's own tokenizer lacks."""
    fits: bool | None = True
    """Whether the model's tokens keep their ids. None if the model has no tokenizer of its own."""


def find_added_tokens(tokenizer: Any, model: Source, choice: ModelChoice) -> AddedTokens:
    if choice.from_scratch or not (choice.tokenizer or choice.add_tokens):
        return AddedTokens()
    try:
        own = load_tokenizer(model).get_vocab()
    except InputError:  # The model has no tokenizer to compare with.
        return AddedTokens(fits=None)
    vocabulary = tokenizer.get_vocab()
    if not own.items() <= vocabulary.items():
        return AddedTokens(fits=all(own.get(t) == number for t, number in vocabulary.items()))
    return AddedTokens(set(vocabulary.values()) - set(own.values()))


@dataclass(frozen=True)
class TokenSurvey:
    """The tokens that the model's stored embeddings don't represent."""

    new: set[int]
    untrained: set[int]
    named: set[int]
    """The tokens of --add-tokens. They are learnt even if the model has them already."""
    used: set[int]
    fresh_rows: dict[str, list[int]]

    @property
    def to_learn(self) -> list[int]:
        return sorted(self.new | self.untrained | self.named)

    def notices(self, tokenizer: Any, *, lora: bool, frozen: list[str]) -> list[str]:
        """`frozen` names the embedding tables that the run leaves as they are."""

        def tokens(ids: set[int]) -> str:
            return listed([repr(token) for token in tokenizer.convert_ids_to_tokens(sorted(ids))])

        found = []
        if self.new:
            found.append(
                f"The model gets {counted(len(self.new), 'new token')}: {tokens(self.new)}."
            )
        if self.untrained and (lora or frozen):
            found.append(f"The model's embeddings of {tokens(self.untrained)} look untrained.")
        if self.to_learn and frozen:
            found.append(
                f"--freeze holds {listed(frozen)} still, so the model may not learn "
                f"{tokens(set(self.to_learn))}. Leave the embeddings out of --freeze."
            )
        elif self.to_learn and lora:
            found.append(f"LoRA trains the embeddings of {tokens(set(self.to_learn))} too.")
        notices = [" ".join(found)] if found else []
        if unused := self.named - self.used:
            notices.append(f"The training data never has {tokens(unused)}. Check --add-tokens.")
        return notices


def survey_tokens(
    model: Any, tokenizer: Any, choice: ModelChoice, new: set[int], named: set[int], used: set[int]
) -> TokenSurvey:
    """Look at the stored embeddings of the tokens that are `used` by the training data."""
    tables, fresh_rows, untrained = embedding_tables(model), {}, set[int]()
    for name in list(tables)[:1] if are_tied(tables) else tables:
        blank = set[int]()
        if choice.lora_rank or choice.freeze:  # Otherwise every row is trained anyway.
            special = tokenizer.added_tokens_decoder.keys()
            blank, copies = untrained_rows(tables[name].weight, (used | named) - new, special)
            untrained |= blank | copies
        # A norm divides by a row's length, so a blank row would get huge gradients.
        if fresh := new | (blank if choice.lora_rank else set()):
            fresh_rows[name] = sorted(fresh)
    return TokenSurvey(new, untrained, named, used, fresh_rows)
