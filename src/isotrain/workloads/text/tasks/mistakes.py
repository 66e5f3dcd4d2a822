"""What a task is given, and what it returns, to list the rows that a model gets wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from isotrain.data.table import Rows
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.order import Indices

Values = NDArray[np.float64]
RowReader = Callable[[int], Rows]
"""Gives one row by its number, with its columns named for their roles."""


@dataclass(frozen=True)
class Scored:
    """An evaluation, with the row of the data that each of its examples was made from."""

    evaluation: Evaluation
    rows: Indices
    """In the order of the evaluation's outputs."""
    losses: Values
    """By row number, the mean loss of the row's targets. It is NaN if the row has none."""


@dataclass(frozen=True)
class Mistakes:
    rows: Indices
    """Row numbers, in any order."""
    severities: Sequence[NDArray[Any]]
    """Keys to sort `rows` by, the main one first. Higher is worse, and NaN is worst."""
    types: dict[str, pa.DataType]
    describe: Callable[[int, RowReader], dict[str, Any]]
    """The columns in `types` for a position in `rows`. It may read `rows` and `quoted`."""
    quoted: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    ranks_all: bool = False
    """True if no row is simply right or wrong, so that all are listed."""
    among: str | None = None
    """What could have been wrong, such as "9 answers", if not the scored rows."""

    def worst_first(self) -> Indices:
        """Positions in `rows`. Equal rows keep the order that they have in the data."""
        keys = (np.where(np.isnan(key), np.inf, key) for key in self.severities[::-1])
        return np.lexsort([self.rows, *(-key for key in keys)])


def ranked_by_loss(scored: Scored) -> Mistakes:
    rows = np.unique(scored.rows)
    losses = scored.losses[rows]
    return Mistakes(
        rows,
        [losses],
        {"loss": pa.float64()},
        lambda position, _: {"loss": figure(losses[position])},
        ranks_all=True,
    )


def figure(value: Any) -> float | None:
    """A number for the file of errors, rounded as `predict` rounds its scores."""
    return None if np.isnan(number := float(value)) else round(number, 6)
