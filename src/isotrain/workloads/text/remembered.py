"""Remember what came of reading a run's data, so that a later run opens none of its files."""

import io
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from isotrain.config.commands import TrainOptions
from isotrain.config.reading import Reading
from isotrain.config.recipe import Columns, Encoding, TrainingData
from isotrain.corpus.blocks import Blocks
from isotrain.credentials import public, redact
from isotrain.data import memory
from isotrain.data.cache import Summary, TokenCache
from isotrain.data.joined import FullBlocks
from isotrain.data.listing import files_state
from isotrain.data.locations import resolve
from isotrain.data.sources import locations_of
from isotrain.data.stamps import Stamp, stamp_if_there
from isotrain.data.tokens import Tokens
from isotrain.errors import InputError
from isotrain.models.source import Source, is_small_file, load_config
from isotrain.system.digests import digests
from isotrain.system.leases import Lease
from isotrain.system.scratch import cache_root
from isotrain.workloads.text import corpora
from isotrain.workloads.text.inputs import TrainingInputs, find_model
from isotrain.workloads.text.rows import Spools, all_sources
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import add_tokens, load_tokenizer_for, task_class
from isotrain.workloads.text.tokenized import Tokenized, stored

_LIBRARIES = (
    *("transformers", "tokenizers", "jinja2", "numpy", "pydantic"),
    *("pyarrow", "openpyxl", "chardet", "pillow"),
)
_KEYED = {
    *(name for group in (Reading, Columns, Encoding, TrainingData) for name in group.model_fields),
    *("model", "tokenizer", "add_tokens"),
    "trust_remote_code",  # A pickled task may import a model's own code.
}
_SOURCES = {"train_data", "eval_data", "mix"}


class Watched:
    """Stands for the options, and notes those that are read, since a task may read any of them."""

    def __init__(self, options: TrainOptions, read: dict[str, object]) -> None:
        self._options, self._read = options, read

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._options, name)
        # The files of the model are compared, and a resumed run pins its revision.
        if name in type(self._options).model_fields and name not in {*_KEYED, "revision"}:
            self._read[name] = value
        return value

    def model_copy(self, **changes: Any) -> "Watched":
        return Watched(self._options.model_copy(**changes), self._read)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainOptions.model_construct, (), self._options.__getstate__()


@dataclass(frozen=True)
class Opening:
    """The outcome of `open_inputs`, before anything else changes the task."""

    options: dict[str, object]
    """The options that were read, besides those in the key."""
    model_files: list[dict[str, str]]
    task_name: str
    task: bytes
    encoding: list[Any]

    @classmethod
    def of(cls, task: Task, read: dict[str, object], *models: Source) -> "Opening | None":
        if (pickled := _pickled(task, task.tokenizer)) is None:
            return None
        files = [*map(_small_files, models)]
        return cls(read, files, task.name, pickled, task.encoding_key(training=True))


@dataclass(frozen=True)
class _Tokens:
    cache: tuple[str, Summary] | None
    """The name of the token cache's folder, and what it holds. None for a corpus."""
    full_size: int | None

    @classmethod
    def of(cls, tokens: Tokens) -> "_Tokens":
        found, size = stored(tokens), tokens.size if isinstance(tokens, FullBlocks) else None
        return cls(None if isinstance(found, Blocks) else (found.folder.name, found.summary), size)

    def open(self, blocks: Blocks | None = None) -> Tokens:
        tokens: Tokens | None = blocks
        if self.cache is not None:
            tokens = TokenCache(cache_root() / "tokens" / self.cache[0]).verified()
        if tokens is None or (self.cache and tokens.summary != self.cache[1]):
            raise ValueError("these are not the tokens that were remembered")
        return FullBlocks(tokens, self.full_size) if self.full_size else tokens


@dataclass(frozen=True)
class Outcome:
    opening: Opening
    named_files: dict[tuple[str, str], dict[str, Stamp | None]]
    """For each source, the images that its cells name."""
    train: dict[str, _Tokens]
    held_out: dict[str, _Tokens]
    calibration: _Tokens | None
    notices: tuple[list[str], list[str]]
    """Those of opening the data, and those of tokenising it."""


def key_of(options: TrainOptions) -> object | None:
    """The data options and the stamps of all files. None unless every file has a version."""
    states = []
    for label, source in all_sources(options).items():
        if (state := files_state(source, options.only(Reading))) is None:
            return None
        states.append([label, state])
    given = ((name, getattr(options, name)) for name in _KEYED - _SOURCES)
    values = {name: public(str(value)) for name, value in given if value is not None}
    return [states, values, options.mix is None, sys.version, [*map(_version, _LIBRARIES)]]


def remember(
    key: object,
    opening: Opening,
    data: Tokenized,
    spools: Spools,
    notices: tuple[list[str], list[str]],
) -> None:
    named = {
        label: {path: stamp for (_, path), stamp in spool.named.items()}
        for label, spool in spools.items()
    }
    if any(stamp and not stamp.version for each in named.values() for stamp in each.values()):
        return
    outcome = Outcome(
        opening,
        named,
        {name: _Tokens.of(tokens) for name, tokens in data.train.items()},
        {name: _Tokens.of(tokens) for name, tokens in data.held_out.items()},
        None if data.calibration is None else _Tokens.of(data.calibration),
        notices,
    )
    if (pickled := _pickled(outcome)) is not None:
        _lease_for(data, key)
        memory.remember(key, pickled)


def recall(
    key: object, options: TrainOptions, find: Callable[..., Source]
) -> tuple[TrainingInputs, Tokenized, tuple[list[str], list[str]]] | None:
    """Return None if anything differs from the earlier run. The inputs have no rows."""
    if (pickled := memory.recall(key)) is None:
        return None
    outcome: Outcome = pickle.loads(pickled)
    opening = outcome.opening
    if any(getattr(options, name) != value for name, value in opening.options.items()):
        return None
    if not all(_are_unchanged(options, *each) for each in outcome.named_files.items()):
        return None
    models = find_model(options, find)
    if [*map(_small_files, models)] != opening.model_files:
        return None
    # Reading the data afresh then either repairs the cache or reports the error in its place.
    with suppress(InputError, OSError, ValueError, TypeError, KeyError):
        options.check_task(opening.task_name)
        task = _restored(opening, options, *models)
        if task.encoding_key(training=True) == opening.encoding:
            data = _tokens(outcome, task, models[0], options)
            _lease_for(data, key)
            return TrainingInputs(task, models[0], {}, {}), data, outcome.notices
    return None


def _lease_for(data: Tokenized, key: object) -> None:
    """While the run lives, pruning must not make its next start read the data again."""
    weakref.finalize(data, Lease.__exit__, Lease(memory.path_of(key)))


def _restored(opening: Opening, options: TrainOptions, model: Source, vocabulary: Source) -> Task:
    """The tokenizer is loaded afresh: it is large, and it knows the folder that it came from."""
    kind = task_class(opening.task_name)
    tokenizer = load_tokenizer_for(kind, vocabulary, options)
    add_tokens(tokenizer, options.add_tokens or [])

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: object) -> object:
            return tokenizer

    task: Task = Unpickler(io.BytesIO(opening.task)).load()
    kind(task.settings.model_copy(deep=True), load_config(model), tokenizer)  # It adjusts that.
    vars(task).pop("tokenizer_fingerprint", None)
    task.config.name_or_path = str(model.folder)
    return task


def _tokens(outcome: Outcome, task: Task, model: Source, options: TrainOptions) -> Tokenized:
    def among(sources: Mapping[str, object], parts: dict[str, _Tokens]) -> dict[str, object]:
        return {name: source for name, source in sources.items() if parts[name].cache is None}

    train, held_out = corpora.open_blocks(
        among(options.training_sources, outcome.train),
        among(options.evaluation_sources, outcome.held_out),
        task,
        model,
        options,
        lambda _: None,
    )
    for name in [*train] if options.eval_fraction else ():
        train[name], held_out[name] = train[name].split(options.eval_fraction or 0)
    return Tokenized(
        {name: part.open(train.get(name)) for name, part in outcome.train.items()},
        {name: part.open(held_out.get(name)) for name, part in outcome.held_out.items()},
        outcome.calibration.open() if outcome.calibration else None,
    )


def _are_unchanged(
    options: TrainOptions, label: tuple[str, str], stamps: dict[str, Stamp | None]
) -> bool:
    if not stamps:
        return True
    locations = locations_of(all_sources(options)[label], options.only(Reading))
    filesystem, _ = resolve((locations or ["."])[0])
    return all(stamp_if_there(filesystem, path) == stamp for path, stamp in stamps.items())


def _small_files(source: Source) -> dict[str, str]:
    """The hash of each config and tokenizer file, with those in folders such as 1_Pooling."""
    found = [*source.folder.glob("*"), *source.folder.glob("[0-9]*/*")]
    files = sorted(path for path in found if is_small_file(path.name) and path.is_file())
    names = (str(path.relative_to(source.folder)) for path in files)
    code = {f"the code of {file}": its.digest for file, its in source.code.items()}
    return dict(zip(names, digests(files), strict=True)) | code


def _pickled(value: object, tokenizer: object = None) -> bytes | None:
    """Leave out `tokenizer`. Returns None if the value holds a credential or can't be pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> str | None:
            is_secret = isinstance(part, str) and "://" in part and redact(part) != part
            if is_secret or isinstance(part, Watched):  # A task that keeps it may read any option.
                raise pickle.PicklingError
            return "tokenizer" if tokenizer is not None and part is tokenizer else None

    with suppress(pickle.PicklingError, TypeError, AttributeError), io.BytesIO() as buffer:
        Pickler(buffer).dump(value)
        return buffer.getvalue()
    return None


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None
