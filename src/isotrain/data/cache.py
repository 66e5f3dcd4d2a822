"""Tokenised rows on disk, written once and then memory-mapped."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from isotrain.credentials import redact
from isotrain.data.copies import Hashes
from isotrain.errors import RunError
from isotrain.system.digests import digests
from isotrain.system.leases import Lease
from isotrain.system.scratch import cache_root, scratch_folder

Indices = NDArray[np.int64]
Example = dict[str, Sequence[int] | Sequence[float] | NDArray[Any]]
"""One tokenised example. Columns named "*input_ids" hold tokens, and count towards its length.

A column whose name starts with "_" has no effect on training, and is not part of the content hash.
"""

_FORMAT = 2
_SUMMARY = "summary.json"
_INPUTS = "_inputs"
_CHECKSUM = "checksum"


@dataclass
class Tally:
    """Counts the rows that have each problem, such as a missing label, and locates the first."""

    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, place: str, count: int = 1) -> None:
        self.counts[what] = self.counts.get(what, 0) + count
        if what not in self.first_places:
            self.first_places[what] = redact(place)  # It is stored, and may name a URL.

    def merge(self, other: "Tally") -> None:
        for what, count in other.counts.items():
            self.add(what, other.first_places[what], count)

    def sentences(self) -> list[str]:
        return [
            f"{count:,} {'row' if count == 1 else 'rows'} {what} "
            f"({'' if count == 1 else 'first: '}{self.first_places[what]})."
            for what, count in self.counts.items()
        ]


@dataclass
class Encoded:
    """The examples made from one batch of input rows."""

    examples: list[Example] = field(default_factory=list)
    target_counts: list[float] = field(default_factory=list)
    rows_used: int = 0
    tally: Tally = field(default_factory=Tally)
    input_hashes: Hashes | None = None
    """Stored beside the tokens, so that copies are found without reading the rows again."""

    def add(self, example: Example, target_count: float) -> None:
        """`target_count` is what the example adds to the denominator of the loss."""
        self.examples.append(example)
        self.target_counts.append(target_count)


@dataclass(frozen=True)
class Summary:
    examples: int
    rows_used: int
    """The number of input rows. It differs from `examples` if rows are split or joined."""
    tokens: int
    weight: float
    """The sum of all examples' target counts."""
    highest_token: int
    tally: Tally
    content_hash: str
    dtypes: dict[str, str]
    file_bytes: dict[str, int]
    source: str
    """The name of the data that the places in `tally` are in."""


class TokenCache:
    """Stores each column as two files: all of its values, and the offset where each row ends."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lease = folder, Lease(folder)
        stored = json.loads((folder / _SUMMARY).read_text(encoding="utf-8"))
        self.summary = Summary(**stored | {"tally": Tally(**stored["tally"])})
        for name, size in self.summary.file_bytes.items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} has the wrong size")
        dtypes = self.summary.dtypes
        self._values = {name: self._map(f"{name}.values", dtypes[name]) for name in dtypes}
        self._offsets = {name: self._map(f"{name}.offsets", "<i8") for name in dtypes}
        self._target_counts = self._map("weights", "<f8")
        self.input_hashes: Hashes = self._map(_INPUTS, "<u8")

    def __len__(self) -> int:
        return self.summary.examples

    def lengths(self, rows: Indices) -> Indices:
        columns = [self._offsets[name] for name in _token_columns(self._offsets)]
        lengths: Indices = np.sum([ends[rows + 1] - ends[rows] for ends in columns], axis=0)
        return lengths

    def used_tokens(self) -> set[int]:
        """The id of every token that some example has."""
        seen = np.zeros(self.summary.highest_token + 1, bool)
        for values in (self._values[name] for name in _token_columns(self._values)):
            for start in range(0, len(values), 1 << 22):
                seen[values[start : start + (1 << 22)]] = True
        return set(np.flatnonzero(seen).tolist())

    def target_counts(self, rows: Indices) -> NDArray[np.float64]:
        counts: NDArray[np.float64] = self._target_counts[rows]
        return counts

    def read(self, rows: Indices) -> list[dict[str, Any]]:
        return [
            {
                name: self._values[name][offsets[row] : offsets[row + 1]]
                for name, offsets in self._offsets.items()
            }
            | {"weight": self._target_counts[row]}
            for row in rows
        ]

    def verified(self) -> "TokenCache":
        """Raise ValueError if a byte has changed. A large file is hashed once, until it changes."""
        files = [self.folder / name for name in self.summary.file_bytes if not name.startswith("_")]
        found = hashlib.sha256(bytes.fromhex("".join(digests(files)))).hexdigest()
        others = (self.folder / _CHECKSUM).read_text(encoding="ascii")
        if found != self.summary.content_hash or others != _checksum(self.folder, self.summary):
            raise ValueError(f"{self.folder} is damaged")
        return self

    def _map(self, name: str, dtype: str) -> NDArray[Any]:
        if not self.summary.file_bytes[name]:
            return np.empty(0, dtype)
        return np.asarray(np.memmap(self.folder / name, dtype, mode="r"))


def cached(
    key: object, dtypes: dict[str, str], encode: Callable[[], Iterable[Encoded]], source: str = ""
) -> TokenCache:
    """Open the cache for `key`. If it is missing or damaged, build it from `encode()` first."""
    source = redact(source)
    return _cached(key, dtypes, lambda folder: _write(folder, dtypes, encode(), source), source)


def cached_afterwards(
    key: Callable[[], object], dtypes: dict[str, str], batches: Iterable[Encoded], source: str
) -> TokenCache:
    """Like `cached`, for rows whose key is known only once they have been read."""
    source = redact(source)
    with _write_errors(), scratch_folder() as aside:
        _write(aside, dtypes, batches, source)

        def move(folder: Path) -> None:
            for file in sorted(aside.iterdir(), key=lambda file: file.name == _SUMMARY):
                shutil.move(file, folder)

        return _cached(key(), dtypes, move, source)


def _cached(
    key: object, dtypes: dict[str, str], fill: Callable[[Path], None], source: str
) -> TokenCache:
    cache = _open_or_build(key, dtypes, fill)
    if cache.summary.tally.counts and cache.summary.source != source:
        # The same rows were cached under another name, which the tally's places would show.
        return _open_or_build([key, source], dtypes, fill)
    return cache


def _open_or_build(key: object, dtypes: dict[str, str], fill: Callable[[Path], None]) -> TokenCache:
    name = hashlib.sha256(json.dumps([_FORMAT, key, dtypes], sort_keys=True).encode()).hexdigest()
    folder = cache_root() / "tokens" / name[:32]
    with _write_errors(), Lease(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            try:
                return TokenCache(folder).verified()
            except (OSError, ValueError, TypeError, KeyError):
                shutil.rmtree(folder, ignore_errors=True)
            try:
                folder.mkdir()
                fill(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return TokenCache(folder)


@contextmanager
def _write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Can't build the token cache in {cache_root() / 'tokens'}: {error}. Free some space, "
            "or set ISOTRAIN_CACHE to another folder."
        ) from error


def _token_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith("input_ids")]


def _joined(rows: list[Any], dtype: str) -> NDArray[Any]:
    if rows and isinstance(rows[0], np.ndarray):  # Pixels are too many to visit one at a time.
        return np.concatenate(rows).astype(dtype, copy=False)
    return np.fromiter(chain.from_iterable(rows), dtype)


def _write(folder: Path, dtypes: dict[str, str], batches: Iterable[Encoded], source: str) -> None:
    names = ["weights", *(f"{name}.{kind}" for name in dtypes for kind in ("values", "offsets"))]
    names.append(_INPUTS)
    hashes = {name: hashlib.sha256() for name in names if not name.startswith("_")}
    totals: Counter[str] = Counter()
    tally, weight, highest_token = Tally(), 0.0, 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}

        def append(name: str, values: NDArray[Any]) -> None:
            files[name].write(values.data)
            if name in hashes:
                hashes[name].update(values.data)

        for name in dtypes:
            append(f"{name}.offsets", np.zeros(1, "<i8"))
        for batch in batches:
            for name, dtype in dtypes.items():
                rows = [example[name] for example in batch.examples]
                values = _joined(rows, dtype)
                append(f"{name}.values", values)
                append(f"{name}.offsets", totals[name] + np.cumsum([*map(len, rows)], dtype="<i8"))
                totals[name] += len(values)
                if name in _token_columns(dtypes):
                    highest_token = max(highest_token, int(values.max(initial=0)))
            append("weights", np.array(batch.target_counts, "<f8"))
            if batch.input_hashes is not None:
                append(_INPUTS, batch.input_hashes.astype("<u8"))
            totals.update(examples=len(batch.examples), rows_used=batch.rows_used)
            weight += sum(batch.target_counts)
            tally.merge(batch.tally)

    summary = Summary(
        examples=totals["examples"],
        rows_used=totals["rows_used"],
        tokens=sum(totals[name] for name in _token_columns(dtypes)),
        weight=weight,
        highest_token=highest_token,
        tally=tally,
        content_hash=hashlib.sha256(b"".join(h.digest() for h in hashes.values())).hexdigest(),
        dtypes=dtypes,
        file_bytes={name: (folder / name).stat().st_size for name in names},
        source=source,
    )
    (folder / _CHECKSUM).write_text(_checksum(folder, summary), encoding="ascii")
    # The summary is written last, so a cache that was left unfinished is rebuilt.
    (folder / _SUMMARY).write_text(json.dumps(asdict(summary)), encoding="utf-8")


def _checksum(folder: Path, summary: Summary) -> str:
    """A hash of all that the content hash leaves out."""
    files = [folder / name for name in summary.file_bytes if name.startswith("_")]
    return hashlib.sha256(json.dumps([asdict(summary), digests(files)]).encode()).hexdigest()
