"""A source of rows that is being scored, and the way back from its examples to its rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from isotrain.commands.trained import Inference
from isotrain.corpus.blocks import Blocks
from isotrain.data.cache import TokenCache
from isotrain.data.table import Table
from isotrain.data.tokens import Tokens
from isotrain.engine.order import Indices
from isotrain.events import Listener
from isotrain.workloads.text.origins import corpus_places, find_places, find_rows
from isotrain.workloads.text.tasks.base import Encoder


@dataclass(frozen=True)
class ScoredSource:
    name: str
    """Empty unless the run's held-out rows come from named sources."""
    rows: Table | Blocks
    tokens: Tokens
    inference: Inference
    emit: Listener

    @property
    def rows_used(self) -> int:
        return len(self.rows) if isinstance(self.rows, Blocks) else self.tokens.summary.rows_used

    @property
    def row_count(self) -> int:
        """With the rows that gave no example."""
        return len(self.tokens.input_hashes)

    @cached_property
    def row_numbers(self) -> Indices:
        """The row that each example was made from, for a task that joins no rows."""
        examples = np.arange(len(self.tokens))
        if len(examples) == self.rows_used == self.row_count:
            return examples
        return find_rows(examples, *self._origin(), self.inference.launcher, self.emit)

    def block_places(self) -> list[tuple[str, str]]:
        """Where each block of running text begins and ends."""
        examples = np.arange(len(self.tokens))
        if isinstance(self.rows, Blocks):
            return corpus_places(examples, self.rows)
        return find_places(examples, *self._origin(), self.inference.launcher, self.emit)

    @property
    def table(self) -> Table:
        assert isinstance(self.rows, Table)
        return self.rows

    def _origin(self) -> tuple[TokenCache, Table, Encoder]:
        assert isinstance(self.tokens, TokenCache)
        task, decimal = self.inference.task, self.inference.options.decimal
        return self.tokens, self.table, task.encoder(self.table, training=False, decimal=decimal)
