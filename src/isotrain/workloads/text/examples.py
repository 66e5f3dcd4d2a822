"""A task's tokenised examples, as the engine reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from isotrain.corpus.blocks import Blocks
from isotrain.data.joined import joined
from isotrain.data.tokens import Tokens
from isotrain.engine.order import Draw, Indices
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.batches import Batch
from isotrain.workloads.text.tokenized import SharedTokens


@dataclass(frozen=True)
class TextExamples:
    task: Task
    cache: Tokens
    name: str
    seed: int = 0
    remote: Sequence[tuple[int, Blocks]] = ()
    """The corpora that must be fetched, each with the number of its first row."""

    @classmethod
    def of(cls, task: Task, sources: Sequence[SharedTokens], name: str, seed: int = 0) -> Self:
        parts = [source.open() for source in sources]
        placed = zip(accumulate(map(len, parts), initial=0), sources, strict=False)
        corpora = [(row, each.stored) for row, each in placed if isinstance(each.stored, Blocks)]
        return cls(task, joined(parts), name, seed, [c for c in corpora if c[1].is_remote])

    def __len__(self) -> int:
        return len(self.cache)

    @property
    def fetch_ahead(self) -> Callable[[Indices], None] | None:
        return self._fetch_ahead if self.remote else None

    def _fetch_ahead(self, rows: Indices) -> None:
        for first, blocks in self.remote:
            blocks.fetch_ahead(rows[(first <= rows) & (rows < first + len(blocks))] - first)

    def close(self) -> None:
        for _, blocks in self.remote:
            blocks.close()

    def lengths(self, rows: Indices) -> Indices:
        return self.task.lengths(self.cache, rows)

    def target_counts(self, rows: Indices) -> NDArray[np.float64] | None:
        return None if self.task.loss_counts_targets else self.cache.target_counts(rows)

    def read(self, draw: Draw) -> list[Any]:
        examples, training = self.cache.read(draw.rows), self.name == "train_data"
        for example, row, epoch in zip(examples, draw.rows, draw.epochs, strict=True):
            seed = (self.seed, int(epoch), int(row)) if training else (int(row),)
            example.update(seed=seed, training=training)
        return examples

    def collate(self, items: list[Any], draw: Draw) -> Batch:
        return self.task.collate(items)
