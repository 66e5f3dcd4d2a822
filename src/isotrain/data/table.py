"""The one shape that all input takes, whatever it was read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a table, by column. Plain Python values, so it can cross processes."""

    columns: dict[str, list[Any]]
    places: list[str]
    """Where each row came from, for messages: "train.csv, line 12"."""

    def __len__(self) -> int:
        return len(self.places)

    def take(self, positions: Sequence[int]) -> "Rows":
        return Rows(
            {name: [values[i] for i in positions] for name, values in self.columns.items()},
            [self.places[i] for i in positions],
        )

    def select(self, names: Sequence[str]) -> "Rows":
        return Rows({name: self.columns[name] for name in names}, self.places)


class Table(ABC):
    """Rows that can be streamed any number of times, always in the same order."""

    name: str
    """What the user called it, for messages."""
    columns: list[str]
    notes: list[str]
    """What the reader decided or passed over that the user should hear of, a sentence each."""
    arrow_types: Mapping[str, Any] = MappingProxyType({})
    """The `pyarrow.DataType` of each column whose type the source declares."""

    @abstractmethod
    def batches(self, size: int) -> Iterator[Rows]:
        """All rows, `size` at a time whatever the file boundaries. Every batch has every column."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever the rows may have, and not when a file is only moved."""
