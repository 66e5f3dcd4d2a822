"""`Tokens`, the common interface of tokenised examples, wherever they are stored."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from isotrain.data.cache import Indices, Summary
from isotrain.data.copies import Hashes


class Tokens(Protocol):
    @property
    def summary(self) -> Summary: ...

    @property
    def input_hashes(self) -> Hashes:
        """A hash of each input row, to find copies by. It is empty if the rows are not known."""

    def __len__(self) -> int: ...

    def lengths(self, rows: Indices) -> Indices: ...

    def target_counts(self, rows: Indices) -> NDArray[np.float64]: ...

    def read(self, rows: Indices) -> list[dict[str, Any]]: ...

    def used_tokens(self) -> set[int]:
        """The id of every token that some example has."""
