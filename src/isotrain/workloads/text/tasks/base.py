"""The interface of a task, and the code that all tasks share."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, Field

from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Tally
from isotrain.data.table import Rows, Table
from isotrain.data.tokens import Tokens
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.order import Indices
from isotrain.engine.seeds import scrambled
from isotrain.errors import InputError
from isotrain.models.building import Architecture
from isotrain.models.configs import narrowness
from isotrain.models.heads import HeadChange
from isotrain.models.remote_code import code_of
from isotrain.models.source import Source, enclosing_tokens, load_tokenizer
from isotrain.strategies.objective import Coupling, LossOutput
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.tasks.batches import Batch, pad
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored, ranked_by_loss
from isotrain.workloads.text.tokenizing import token_ids

Encoder = Callable[[Rows], Encoded]

SETTINGS_FILE = "isotrain.json"
_LONGEST_TRIAL_ROW = 14


class TaskSettings(BaseModel):
    """Saved with a model, so that evaluate and predict encode rows as training did."""

    task: str
    columns: dict[str, str] = {}
    max_length: int
    overlong: Literal["error", "drop", "truncate"] = "truncate"
    label_type: Literal["str", "int", "float", "bool"] = "str"
    details: dict[str, Any] = Field({}, exclude_if=lambda details: not details)
    """The task's own settings, as JSON. One that changes tokens belongs in `encoding_key` too."""


class Task(ABC):
    """Turns rows into examples, and examples into a loss. CONTRIBUTING.md has a whole example.

    It holds a config and a tokenizer but no weights, so it is cheap to send to workers. Its
    methods get rows whose columns are named for their roles, such as "text" and "label".
    """

    name: ClassVar[str]
    auto_class: ClassVar[str]
    """The transformers class that loads the model, such as "AutoModelForCausalLM"."""
    defaults: ClassVar[Defaults]
    default_max_length: ClassVar[int] = 512
    higher_is_better: ClassVar[dict[str, bool]] = {"loss": False}
    """The metrics that --best-metric accepts, and which way each one improves."""
    loss_counts_targets = False
    """True if `loss` returns the count of targets, because encoding can't know it."""
    scans_before_split: ClassVar[bool] = False
    """True if `scan_data` must also see the held-out rows, which may have labels of their own."""
    cuts_texts: ClassVar[bool] = False
    """True if --eval-fraction may hold out the end of a text, when it can't spare a whole row."""
    needs_reference: ClassVar[bool] = False
    """True if `loss` compares with the starting model. On examples that lack the key "reference",
    it must return that model's values as `outputs["reference"]`. Later examples have them."""
    reads_text: ClassVar[bool] = True
    """If False, `tokenizer` is whatever `load_processor` returns."""
    joins_texts: ClassVar[bool] = False
    """True if its examples are blocks of running text, of which only the last can be short."""
    takes_tokens: ClassVar[bool] = False
    """True if `choose_columns` and the encoder also take rows that are tokenised already."""
    tokenizer_settings: ClassVar[dict[str, Any]] = {}
    trained_elsewhere = False
    """True if isotrain did not train this model. Labels may then be its class ids."""
    head_change = HeadChange()
    """What the labels that `scan_data` found do to the head of the model that is trained."""
    _counts: Counter[str] = Counter()  # noqa: RUF012  # `scan_data` may replace it, never edit it.

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        self.settings, self.config, self.tokenizer = settings, config, tokenizer
        if not self.reads_text:
            return
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        if tokenizer.pad_token is None:
            # Masks are made from lengths, so the end token is still learnt if it is the padding.
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise InputError("The tokenizer has no padding or end token. Use another --tokenizer.")

    # Choosing the task and its columns.

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        """Whether the data is clearly meant for this task, so that --task can be left out."""
        return False

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        """Whether a model that isotrain didn't train was trained for this task."""
        return False

    @classmethod
    @abstractmethod
    def supports(cls, config: Any) -> bool:
        """Whether a model with this config can be trained for the task."""

    @classmethod
    @abstractmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        """Map each role to a column. Without `labelled`, give only those that prediction needs."""

    @classmethod
    def load_processor(cls, source: Source) -> Any:
        return load_tokenizer(source, **cls.tokenizer_settings)

    @classmethod
    def usual_max_length(cls, model: Source) -> int:
        return cls.default_max_length

    def configure(self, model: Source, recipe: Recipe | None) -> None:  # noqa: B027
        """Fill in `settings.details`. There is no recipe for a model that is already trained."""

    # Training and evaluation.

    @property
    def recorded_settings(self) -> dict[str, Any]:
        """Fields of the stored recipe that no option sets. A resume refuses to change them."""
        return {}

    def usual_learning_rate(self) -> float:
        """The default for fine-tuning every weight with AdamW."""
        return min(max(5e-5 * narrowness(self.config) ** 2, 1e-5), 1e-3)

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        """Collect what encoding needs from the training rows, such as labels. Returns notices."""
        return []

    def admit_unseen_labels(self, tables: Iterable[Table]) -> None:  # noqa: B027
        """For a task with labels: let these evaluation rows have some that the model lacks."""

    @property
    def has_unseen_labels(self) -> bool:
        return False

    def strata(self, rows: Rows) -> list[str]:
        """Each row's group. --eval-fraction holds out the same share of every group."""
        return [""] * len(rows)

    def calibration_fraction(self, table: Table, recipe: Recipe) -> float:
        """The share of the training rows to hold out for `calibrate`."""
        return 0.0

    @property
    @abstractmethod
    def dtypes(self) -> dict[str, str]:
        """The keys of an example, with the NumPy type that each is stored in."""

    def dtypes_of(self, table: Table) -> dict[str, str]:
        """`dtypes` for the examples of one table, whose columns may add a key."""
        return self.dtypes

    @abstractmethod
    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        """Return the function that tokenises a batch of rows. It may run on any node."""

    def regroup(self, batches: Iterable[Encoded]) -> Iterable[Encoded]:
        """Run encoding steps that need the batches in order, such as joining text into blocks."""
        return batches

    def lengths(self, cache: Tokens, rows: Indices) -> Indices:
        """Each row's cost in a forward pass, in tokens."""
        return cache.lengths(rows)

    def count_targets(self, example: dict[str, Any]) -> float | None:
        """What an example that was read adds to the loss's divisor, if that can be known."""
        return None if self.loss_counts_targets else float(example["weight"])

    @abstractmethod
    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        """Make a batch. For random draws, give each example's "seed" to `default_rng`.

        That seed differs by row and epoch, and is fixed in evaluation, where "training" is False.
        Drawing from the global generators works too, but makes the cut part of the recipe.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> LossOutput:
        """Sum the loss over the batch. In evaluation mode, add the outputs that `measure` needs.

        Each row's loss must depend on that row alone, and only the model may draw random numbers.
        For a loss that couples rows, return `summaries` and define `coupling`.
        """

    @property
    def coupling(self) -> Coupling | None:
        return None

    def calibrate(self, evaluation: Evaluation) -> dict[str, Any]:
        """Fit some of `settings.details` to the rows that `calibration_fraction` held out."""
        return {}

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        """Compute the task's metrics, besides the loss."""
        return {}

    def confusions(self, evaluation: Evaluation) -> list[tuple[str, str, int]]:
        """For a task with classes, count each pair of a true and a predicted label."""
        return []

    def mistakes(self, scored: Scored) -> Mistakes:
        """The rows for `evaluate --errors`. By default all of them, if `loss` has `row_losses`."""
        if scored.evaluation.row_losses is None:
            raise InputError(f"The task {self.name} gives no loss for each row. Drop --errors.")
        return ranked_by_loss(scored)

    def describe_example(self, example: dict[str, Any]) -> str:
        """Show an example for --dry-run, with any targets between ⟦ and ⟧."""
        return str(self.tokenizer.decode(example["input_ids"].tolist()))

    def label_counts(self) -> dict[str, int]:
        return dict(self._counts.most_common())

    # Shared by all tasks.

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.auto_class, self.config, self.head_change.head_ids)

    def encoding_key(self, *, training: bool) -> list[Any]:
        """The token cache's key, apart from the rows: everything else that affects encoding."""
        settings = self.settings.model_dump(exclude={"columns", "details"})
        return [settings, self.tokenizer_fingerprint]

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # Each call of the tokenizer sets padding and truncation, which would alter the hash.
            backend.no_padding()
            backend.no_truncation()
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        identity = [rules, self.tokenizer.special_tokens_map, self.tokenizer.chat_template]
        identity += [code.digest] if (code := code_of(self.tokenizer)) else []
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Write the config, tokenizer and task settings: a model's folder without its weights."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        (folder / SETTINGS_FILE).write_text(self.settings.model_dump_json(indent=2) + "\n", "utf-8")

    def initial_bias(self, examples: Tokens) -> list[float] | None:
        """The bias that a new head starts with, or None to leave it as it is."""
        return None

    def adjust_for_export(self, model: Any) -> None:  # noqa: B027
        """Set whatever plain transformers needs to use the model as isotrain does."""

    @property
    def counted(self) -> int:
        """A long row's tokens need to be counted only this far."""
        return max(self.settings.max_length, 20_000)

    def keep_long_row(self, length: int, place: str, tally: Tally, outcome: str = "cut to") -> bool:
        """Apply --overlong to a row that is too long, and return whether to keep the row."""
        limit = self.settings.max_length
        if self.settings.overlong == "error":
            count = f"{length:,}" if length <= self.counted else f"over {self.counted:,}"
            raise InputError(
                f"{place}: the row has {count} tokens and --max-length is {limit}. Raise it, "
                "or set --overlong to truncate or drop."
            )
        keep = self.settings.overlong == "truncate"
        tally.add(f"{outcome if keep else 'dropped for having over'} {limit} tokens", place)
        return keep

    @cached_property
    def enclosing_tokens(self) -> tuple[list[int], list[int]]:
        return enclosing_tokens(self.tokenizer)

    def encode_texts(self, texts: list[str], places: list[str]) -> Iterator[tuple[list[int], int]]:
        """Each text's tokens, with special ones and cut to fit, and their number before the cut."""
        before, after = self.enclosing_tokens
        special = len(before) + len(after)
        for ids in token_ids(self.tokenizer, texts, places, self.counted + 1):
            kept = [*before, *ids[: self.settings.max_length - special], *after]
            yield kept or [self.tokenizer.pad_token_id], len(ids) + special

    def trial_batch(self, rows: Sequence[int]) -> Batch:
        """Some of three made-up rows that differ in length. They are the same in every run."""
        tokenizer, (before, after) = self.tokenizer, self.enclosing_tokens
        ordinary = np.setdiff1d(np.arange(min(len(tokenizer), 2000)), tokenizer.all_special_ids)
        room = min(_LONGEST_TRIAL_ROW, self.settings.max_length) - len(before) - len(after)
        examples = []
        for row in rows:
            picks = scrambled(row, np.arange(max(1, room * (4 - row) // 4))) % len(ordinary)
            examples.append({"input_ids": [*before, *ordinary[picks], *after]})
        return self.pad_inputs(examples)

    def pad_inputs(self, examples: Sequence[dict[str, Any]]) -> Batch:
        """The model's inputs, padded on the right."""
        ids = [example["input_ids"] for example in examples]
        inputs = {
            "input_ids": pad(ids, self.tokenizer.pad_token_id),
            "attention_mask": pad([np.ones(len(row), np.int64) for row in ids], 0),
            "lengths": np.array([len(row) for row in ids]),  # An array stays on the host.
        }
        if any("token_type_ids" in example for example in examples):  # Sources may differ.
            segments = [e.get("token_type_ids", [0] * len(e["input_ids"])) for e in examples]
            inputs["token_type_ids"] = pad(segments, 0)
        return inputs
