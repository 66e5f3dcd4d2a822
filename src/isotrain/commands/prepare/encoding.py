"""How rows become tokens: with the causal-lm task's own encoder, so that training agrees."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from isotrain.config.preparing import PrepareOptions
from isotrain.corpus.manifest import CORPUS_FORMAT, Vocabulary
from isotrain.credentials import public
from isotrain.data.cache import Encoded
from isotrain.data.table import Rows, Table
from isotrain.errors import InputError
from isotrain.events import Activity, Listener
from isotrain.models.source import load_config
from isotrain.runs.checkpoints import digest
from isotrain.runs.record import READING_VERSION
from isotrain.workloads.text.finding import ModelFinder
from isotrain.workloads.text.tasks.base import Encoder, TaskSettings
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from isotrain.workloads.text.tasks.choosing import add_tokens, max_length_of
from isotrain.workloads.text.tasks.token_rows import WholeRows


@dataclass(frozen=True)
class Encoding:
    task: CausalLanguageModel
    encoder: Encoder
    tokenizer_name: str
    dtype: Literal["<u2", "<u4"]
    key: str
    """Changes whenever the same rows could give other tokens."""

    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.task.tokenizer, self.tokenizer_name)

    def encode(self, rows: Rows) -> Encoded:
        encoded = self.encoder(rows)
        if not isinstance(encoded, WholeRows):
            return encoded
        end = self.task.tokenizer.eos_token_id
        for example, place in zip(encoded.examples, encoded.places, strict=True):
            ids = example["input_ids"]
            if example.get("labels", ids) != ids:
                raise InputError(
                    f"{place}: the labels mask or change some tokens, and a corpus holds no "
                    "labels. Give the rows to `isotrain train` directly. To learn every token, "
                    "name the column of labels in --ignore-columns."
                )
            if ids[-1] != end:
                encoded.tally.add(
                    "with no end token, so nothing marks where the next starts", place
                )
        return encoded


def load_encoding(
    options: PrepareOptions, sample: Table, cleanup: ExitStack, emit: Listener
) -> Encoding:
    """`sample` has columns that are named for their roles."""
    find, kind = ModelFinder(cleanup, emit, trusted=options.trust_remote_code), CausalLanguageModel
    emit(Activity(f"Fetching {options.tokenizer or options.model}"))
    if options.model:
        source = find(options.model, options.revision, weights=False, option="--model")
        config = load_config(source)
        if not kind.supports(config):
            raise InputError(
                f"{source.name} is a {config.model_type} model, and only text for causal-lm can be "
                "prepared. Give the files to `isotrain train` directly. To use only this model's "
                "tokenizer, give it as --tokenizer."
            )
        max_length_of(kind, config, options.max_length, source)
    if options.tokenizer:
        revision = None if options.model else options.revision
        source = find(options.tokenizer, revision, weights=False, option="--tokenizer")
    tokenizer = kind.load_processor(source)
    add_tokens(tokenizer, options.add_tokens or [])
    # The encoder gives whole documents, so the length has no effect.
    task = kind(TaskSettings(task=kind.name, max_length=kind.default_max_length), None, tokenizer)
    rules = [task.tokenizer_fingerprint, task.enclosing_tokens, tokenizer.split_special_tokens]
    return Encoding(
        task,
        task.encoder(sample, training=True, decimal=None),
        public(source.name),
        "<u2" if max(tokenizer.get_vocab().values()) < 1 << 16 else "<u4",
        digest([CORPUS_FORMAT, READING_VERSION, rules, "text" in sample.columns]),
    )
