"""`Table`, the common interface of every data source, and `Rows`, one batch of it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from isotrain.data.values import as_text

_SAMPLE_ROWS, _SAMPLE_CELLS = 1000, 500_000


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a table, stored by column as plain, picklable Python values."""

    columns: dict[str, list[Any]]
    places: list[str]
    """Where each row came from, for messages: "train.csv, line 12"."""

    def __len__(self) -> int:
        return len(self.places)

    def texts(self, column: str) -> list[str]:
        pairs = zip(self.columns[column], self.places, strict=True)
        return [as_text(value, place, column) for value, place in pairs]

    def take(self, positions: Sequence[int]) -> "Rows":
        return Rows(
            {name: [values[i] for i in positions] for name, values in self.columns.items()},
            [self.places[i] for i in positions],
        )


def by_row(columns: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


class Table(ABC):
    """Rows that can be streamed any number of times, always in the same order."""

    name: str
    """The source as the user gave it, for messages."""
    columns: list[str]
    notes: list[str]
    """Sentences that tell the user what the reader guessed or skipped."""
    arrow_types: Mapping[str, Any] = MappingProxyType({})
    """The `pyarrow.DataType` of each column whose type the source declares."""
    most_rows: int | None = None
    """For rows as large as images, how many to send to another process at once."""

    @abstractmethod
    def batches(self, size: int) -> Iterator[Rows]:
        """Yield all rows, `size` at a time, across file boundaries. Each batch has every column."""

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        """Like `batches`, but only `names` are sure to be there. A wide table reads less."""
        return self.batches(size)

    @property
    def sample_rows(self) -> int:
        """How many rows to look at, to tell what each column holds."""
        return min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // max(len(self.columns), 1), 20))

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash that changes whenever the rows could, but not when a file is moved."""

    def fingerprint_of(self, names: Collection[str]) -> str:
        """Like `fingerprint`, but it need not change when other columns do."""
        return self.fingerprint()
