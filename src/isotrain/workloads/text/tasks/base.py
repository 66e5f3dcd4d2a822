"""What every task offers the jobs, and what all tasks share."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example, Tally, TokenCache
from isotrain.data.table import Rows, Table
from isotrain.errors import InputError
from isotrain.models.building import Architecture
from isotrain.models.fast import packer_of
from isotrain.workloads.text.tasks.guessing import ColumnGuesser

Batch = dict[str, Any]
Encoder = Callable[[Rows], Encoded]

IGNORED = -100
"""The label of a position that has no loss."""
SETTINGS_FILE = "isotrain.json"

# These count positions from after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "luke", "xmod", "data2vec-text")


class TaskSettings(BaseModel):
    """Saved beside a model, so that it is later fed the way it was trained."""

    task: str
    columns: dict[str, str] = {}
    max_length: int
    overlong: Literal["error", "drop", "truncate"] = "truncate"
    label_type: Literal["str", "int", "bool"] = "str"


@dataclass(frozen=True)
class Defaults:
    max_length: int
    global_batch_size: int
    epochs: int
    min_steps: int = 0
    """Small data gets more epochs, to reach this many steps."""


@dataclass(frozen=True)
class Inputs:
    """Rows made ready for prediction. A row may have become several examples."""

    examples: list[Example]
    rows: list[int]
    """For each example, the position of its row."""
    tally: Tally


class Task(ABC):
    """Holds a config and a tokenizer but no weights, so it is cheap to send to workers.

    Its methods get tables and rows whose columns are named for their roles.
    """

    name: ClassVar[str]
    auto_class: ClassVar[str]
    labels_escape_strata: ClassVar[bool] = False
    """Whether a split can leave every row of a label in the held-out part."""
    trained_elsewhere = False
    """Then data may give its classes by number. isotrain's own numbers mean nothing outside."""
    defaults: ClassVar[Defaults]
    higher_is_better: ClassVar[dict[str, bool]]
    """For each metric that can choose the best checkpoint."""
    tokenizer_settings: ClassVar[dict[str, Any]] = {}
    generated_columns: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        self.settings, self.config, self.tokenizer = settings, config, tokenizer
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        if tokenizer.pad_token is None:
            # Masks come from lengths, so an end token that is also the padding keeps its loss.
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise InputError("The tokenizer has no padding or end token. Use another --tokenizer.")

    # Choosing the task and its columns.

    @classmethod
    @abstractmethod
    def recognises(cls, guesser: ColumnGuesser, config: Any) -> bool:
        """Whether the data plainly is for this task."""

    @classmethod
    @abstractmethod
    def is_trained_in(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        """Whether a model that isotrain didn't train is a model for this task."""

    @classmethod
    @abstractmethod
    def supports(cls, config: Any) -> bool:
        """Whether a model of this type can be trained for the task."""

    @classmethod
    @abstractmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        """The column for each role. Without `labelled`, only those that prediction needs."""

    # Training and evaluation.

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        """Learn from the training rows whatever encoding needs. Returns notices."""
        return []

    def strata(self, rows: Rows) -> list[str]:
        """The groups that a held-out split keeps in proportion."""
        return [""] * len(rows)

    @property
    @abstractmethod
    def dtypes(self) -> dict[str, str]:
        """The keys of an example, with the NumPy type that each is stored in."""

    @abstractmethod
    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        """A function of a batch of rows alone, which may run on any node."""

    def regroup(self, batches: Iterable[Encoded]) -> Iterable[Encoded]:
        """Whatever encoding has to see the batches in order."""
        return batches

    @abstractmethod
    def collate(self, examples: list[dict[str, Any]]) -> Batch: ...

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The loss summed over the batch and, in evaluation mode, what `measure` needs."""

    @abstractmethod
    def measure(self, loss: float, weight: float, observations: NDArray[Any]) -> dict[str, float]:
        """The task's metrics over a whole evaluation."""

    def confusions(self, observations: NDArray[Any]) -> list[tuple[str, str, int]]:
        """For a task with classes: each true and predicted label that met, and how often."""
        return []

    @abstractmethod
    def describe_example(self, example: dict[str, Any]) -> str:
        """An example as the model sees it, with what is supervised between ⟦ and ⟧."""

    def label_counts(self) -> dict[str, int]:
        return {}

    # Prediction.

    @property
    @abstractmethod
    def output_types(self) -> dict[str, pa.DataType]: ...

    def resolve_generation(self, generation: Generation) -> Generation:
        """Check the generation settings, and fill in their defaults."""
        if given := sorted(generation.model_fields_set - {"seed"}):
            raise InputError(
                f"--{given[0].replace('_', '-')} is for models that generate text, and this one "
                f"is for {self.name}. Drop the option."
            )
        return generation

    @abstractmethod
    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs: ...

    @abstractmethod
    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        """A result for each example, which doesn't depend on the others."""

    def answers(self, rows: Rows, results: list[list[Any]]) -> list[dict[str, Any]]:
        """Each row's output columns, from the results of its examples."""
        return [only for (only,) in results]

    # What all tasks share.

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.auto_class, self.config)

    def encoding_key(self, *, training: bool) -> list[Any]:
        """All that encoding depends on besides the rows."""
        settings = self.settings.model_dump(exclude={"columns"})
        return [settings, self.tokenizer_fingerprint]

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # These two are set anew by every call, and would change the hash.
            backend.no_padding()
            backend.no_truncation()
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        identity = [rules, self.tokenizer.special_tokens_map, self.tokenizer.chat_template]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Write all of a model's folder but its weights."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        (folder / SETTINGS_FILE).write_text(self.settings.model_dump_json(indent=2) + "\n", "utf-8")

    def mean_target(self, examples: TokenCache) -> float | None:
        """Where a new head with one output should start."""
        return None

    def adjust_for_export(self, model: Any) -> None:  # noqa: B027
        """Set whatever plain transformers needs to use the model as isotrain does."""

    def keeps_overlong(self, length: int, place: str, tally: Tally, fate: str = "cut to") -> bool:
        """Apply --overlong to a row that doesn't fit."""
        limit = self.settings.max_length
        if self.settings.overlong == "error":
            raise InputError(
                f"{place}: the row has {length:,} tokens and --max-length is {limit}. Raise it, "
                "or set --overlong to truncate or drop."
            )
        keep = self.settings.overlong == "truncate"
        tally.add(f"{fate if keep else 'dropped for having over'} {limit} tokens", place)
        return keep

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, special = probe["input_ids"], probe["special_tokens_mask"]
        if all(special):
            return [], []
        return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]

    def pad_inputs(self, examples: Sequence[dict[str, Any]]) -> Batch:
        """The model's inputs, padded on the right."""
        ids = [example["input_ids"] for example in examples]
        inputs = {
            "input_ids": pad(ids, self.tokenizer.pad_token_id),
            "attention_mask": pad([np.ones(len(row), np.int64) for row in ids], 0),
        }
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = pad([example["token_type_ids"] for example in examples], 0)
        return inputs


def pad(rows: Sequence[Any], filler: int) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def logits_of(model: Any, batch: Batch, device: torch.device | None = None) -> Tensor:
    """In fp32, whatever the model computes in."""
    if packer := packer_of(model):
        return packer.logits(batch).float()
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = {name: batch[name].to(device) for name in names if name in batch}
    if getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    logits: Tensor = model(**inputs).logits
    return logits.float()


def generates(config: Any) -> bool:
    """Whether the model was saved as a language model."""
    return any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or [])


def position_limit(config: Any) -> int | None:
    """The most tokens that a model can take, if it has a limit."""
    config = config.get_text_config()
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is None or limit < 1:
        return None
    if any(family in config.model_type for family in _OFFSET_POSITIONS):
        return limit - int(config.pad_token_id or 0) - 1
    return limit
