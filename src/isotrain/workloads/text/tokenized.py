"""Tokenise a run's sources, and pass the tokens to its workers."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress

import numpy as np

from isotrain.config.commands import TrainOptions
from isotrain.config.sources import short_names
from isotrain.corpus.blocks import Blocks
from isotrain.data.cache import Encoded, Tally, TokenCache, cached, cached_afterwards
from isotrain.data.copies import copied, input_hashes
from isotrain.data.joined import FullBlocks
from isotrain.data.readers.streamed import sole_reader
from isotrain.data.spool import Spool
from isotrain.data.table import Rows, Table
from isotrain.data.tokens import Tokens
from isotrain.data.views import BATCH_ROWS, Mask
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.checkpoints import digest
from isotrain.runs.record import SourceUse
from isotrain.workers.agreement import content
from isotrain.workers.base import Launcher, SharedFolder
from isotrain.workloads.ordering import TrainingSource
from isotrain.workloads.text.facts import describe_tokens
from isotrain.workloads.text.inputs import TrainingInputs
from isotrain.workloads.text.tasks.base import Task


@dataclass(frozen=True)
class Tokenized:
    train: dict[str, Tokens]
    held_out: dict[str, Tokens]
    calibration: Tokens | None = None


def tokenize_all(
    inputs: TrainingInputs, launcher: Launcher, options: TrainOptions, emit: Listener
) -> Tokenized:
    task = inputs.task
    encode = partial(tokenize, task, launcher=launcher, emit=emit, decimal=options.decimal)
    train = {
        name: encode(rows, training=True, name=name, spool=inputs.read_last.get(name))
        for name, rows in inputs.train.items()
    }
    held_out = {}
    for name, rows in inputs.held_out.items():
        held_out[name] = tokens = encode(rows, training=False, name=name)
        if isinstance(rows, Blocks):
            continue
        if (shared := copies_in(tokens, train)).any():
            places = chain.from_iterable(batch.places for batch in rows.batches(BATCH_ROWS))
            overlap, first = Tally(), next(compress(places, shared))
            what = "with the same input as a training row, which can make the scores too good"
            overlap.add(what, first, int(shared.sum()))
            emit(Notice(f"{title_of('Evaluation data', name)}: {overlap.sentences()[0]}"))
        if options.eval_fraction and task.cuts_texts:
            held, kept = tokens.summary.tokens, train[name].summary.tokens
            if (share := held / (held + kept)) > 2 * options.eval_fraction:
                whose = f"the tokens of {name}" if name else "all tokens"
                emit(Notice(f"Whole texts are held out, and they have {share:.0%} of {whose}."))
    calibration = None
    if (table := inputs.calibration_table) is not None:
        calibration = encode(table, training=False, title="Rows held out for thresholds")
    if options.mix and task.joins_texts:
        for name, rows in inputs.train.items():
            if isinstance(rows, Blocks) or "text" in rows.columns:
                train[name] = FullBlocks(train[name], task.settings.max_length)
    if backend := getattr(task.tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # Or only a run that did tokenise would export the last call's.
    return Tokenized(train, held_out, calibration)


def training_sources(task: Task, data: Tokenized, options: TrainOptions) -> list[TrainingSource]:
    """What the order of the rows depends on. A source's content includes its labels' meaning."""
    labels = list(task.label_counts() and task.config.id2label.values())
    calibration = [] if data.calibration is None else [data.calibration.summary.content_hash]
    weights, sources = [*options.mix.values()] if options.mix else [1.0], []
    for (name, tokens), weight in zip(data.train.items(), weights, strict=True):
        blocks, given = stored(tokens), options.train_data
        # A token cache has the name of the first file that had these rows.
        place = os.fsdecode(given) if isinstance(given, str | os.PathLike) else None
        use = SourceUse(
            name=name or short_names([place or tokens.summary.source]).popitem()[1],
            content=digest([tokens.summary.content_hash, labels, *calibration]),
            rows=len(tokens),
            weight=weight,
            span_rows=blocks.span_rows if isinstance(blocks, Blocks) else None,
        )
        sources.append(TrainingSource(use, partial(task.lengths, tokens)))
    return sources


def stored(tokens: Tokens) -> TokenCache | Blocks:
    """The examples as they are on disk."""
    found = tokens.blocks if isinstance(tokens, FullBlocks) else tokens
    assert isinstance(found, TokenCache | Blocks)
    return found


def copies_in(held_out: Tokens, train: dict[str, Tokens]) -> Mask:
    """Which of the held-out rows have the same input as a training row."""
    found = [copied(held_out.input_hashes, tokens.input_hashes) for tokens in train.values()]
    return np.asarray(np.any(found, axis=0))


def title_of(kind: str, name: str) -> str:
    return f"{kind} ({name})" if name else kind


def tokenize(
    task: Task,
    rows: Table | Blocks,
    launcher: Launcher,
    emit: Listener,
    *,
    training: bool,
    decimal: str | None,
    title: str | None = None,
    name: str = "",
    spool: Spool | None = None,
) -> Tokens:
    """`spool` is that of the rows' files, if this is the last pass over them."""
    tokens: Tokens
    if isinstance(rows, Blocks):
        tokens, source = rows, rows.summary.source
    else:
        tokens = _cached(task, rows, launcher, emit, spool, training=training, decimal=decimal)
        source = rows.name
    summary, purpose = tokens.summary, "train" if training else "evaluate"
    # A row whose label the model lacks has no weight in the loss, and is still scored.
    if not (len(tokens) if task.has_unseen_labels else summary.weight):
        reasons = " ".join(summary.tally.sentences()) or "Give more rows, or hold out more."
        raise InputError(f"Nothing in {source} is left to {purpose} on. {reasons}")
    if task.reads_text:
        check_vocabulary(task, summary.highest_token)
    title = title or title_of("Training data" if training else "Evaluation data", name)
    for sentence in summary.tally.sentences():
        emit(Notice(f"{title}: {sentence}"))
    return tokens


def _cached(
    task: Task,
    table: Table,
    launcher: Launcher,
    emit: Listener,
    spool: Spool | None,
    *,
    training: bool,
    decimal: str | None,
) -> TokenCache:
    hashes: deque[Encoded] = deque()

    def batches() -> Iterator[Rows]:
        for rows in table.batches(table.most_rows or BATCH_ROWS):
            hashes.append(Encoded(input_hashes=input_hashes(rows)))
            yield rows

    def encode() -> Iterator[Encoded]:
        encoder = task.encoder(table, training=training, decimal=decimal)
        done = 0
        for encoded in launcher.preprocess(encoder, batches()):
            done += encoded.rows_used
            emit(Activity(f"Tokenising {table.name}", done))
            yield encoded

    def examples() -> Iterator[Encoded]:
        for encoded in chain(task.regroup(encode()), [Encoded()]):
            yield encoded
            while hashes:
                yield hashes.popleft()

    def key() -> object:
        return [table.fingerprint(), encoding, decimal]

    encoding, dtypes = task.encoding_key(training=training), task.dtypes_of(table)
    if task.reads_text:  # tokenizer_config.json sets these, and the fingerprint may not show them.
        encoding = [encoding, task.enclosing_tokens, task.tokenizer.split_special_tokens]
    if spool is None or not task.reads_text:  # The fingerprint of images takes a pass of its own.
        return cached(key(), dtypes, examples, table.name)
    with sole_reader(spool):
        if spool.unchecked:
            with spool.last_pass():
                return cached_afterwards(key, dtypes, examples(), table.name)
    known = key()
    with spool.last_pass():
        return cached(known, dtypes, examples, table.name)


def check_vocabulary(task: Task, highest_token: int) -> None:
    known = getattr(task.config.get_text_config(), "vocab_size", None)
    if known and max(highest_token, task.tokenizer.pad_token_id) >= known:
        raise InputError(
            f"The tokenizer has {len(task.tokenizer):,} tokens and the model only {known:,}. Use "
            "the model's own tokenizer, or give --tokenizer together with --from-scratch."
        )


@dataclass(frozen=True)
class SharedTokens:
    """Tokens as workers get them. A token cache is copied to their nodes, and a corpus is not."""

    stored: SharedFolder | Blocks
    full_size: int | None = None

    def open(self) -> Tokens:
        stored = self.stored
        tokens = stored if isinstance(stored, Blocks) else TokenCache(stored.local_path())
        return FullBlocks(tokens, self.full_size) if self.full_size else tokens

    def describe(self) -> str:
        """For workers to compare."""
        if isinstance(self.stored, Blocks):
            return content(self.stored.summary.content_hash)
        return describe_tokens(self.stored.local_path())


def shared(tokens: Tokens, launcher: Launcher) -> SharedTokens:
    found, size = stored(tokens), tokens.size if isinstance(tokens, FullBlocks) else None
    return SharedTokens(found if isinstance(found, Blocks) else launcher.share(found.folder), size)
