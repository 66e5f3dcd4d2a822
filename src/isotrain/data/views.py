"""Views of a table: a selection of renamed columns, and a seeded train/held-out split."""

import random
from collections import Counter
from collections.abc import Callable, Iterator

from isotrain.data.table import Rows, Table

BATCH_ROWS = 1024
_Select = Callable[[Iterator[Rows], bool], Iterator[Rows]]


class Roles(Table):
    """Selected columns of a table, renamed to their roles in a task, such as "text" or "label"."""

    def __init__(self, source: Table, columns: dict[str, str]) -> None:
        self.source, self.sources = source, columns
        self.name, self.columns, self.notes = source.name, list(columns), source.notes

    def of(self, rows: Rows) -> Rows:
        return Rows({role: rows.columns[name] for role, name in self.sources.items()}, rows.places)

    def batches(self, size: int) -> Iterator[Rows]:
        return map(self.of, self.source.batches(size))

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()} {sorted(self.sources.items())}"


def split(
    table: Table, fraction: float, seed: int, strata: Callable[[Rows], list[str]]
) -> tuple[Table, Table]:
    """Return a stratified (training, held-out) split. Every stratum keeps a row for training."""
    sizes = Counter(stratum for rows in table.batches(BATCH_ROWS) for stratum in strata(rows))
    quotas: Counter[str] = Counter()
    owed = 0.0
    for stratum, size in sorted(sizes.items()):
        # Carry the rounding error to the next stratum, so that the total is right.
        owed += size * fraction
        quotas[stratum] = max(0, min(round(owed), int(size * fraction) + 1, size - 1))
        owed -= quotas[stratum]

    def select(batches: Iterator[Rows], held_out: bool) -> Iterator[Rows]:
        # Selection sampling gives exact counts in one pass, without holding the rows in memory.
        generator, wanted, left = random.Random(seed), quotas.copy(), sizes.copy()
        for rows in batches:
            positions = []
            for position, stratum in enumerate(strata(rows)):
                chosen = generator.random() * left[stratum] < wanted[stratum]
                left[stratum] -= 1
                wanted[stratum] -= chosen
                if chosen == held_out:
                    positions.append(position)
            if positions:
                yield rows.take(positions)

    key = f"{fraction} {seed} {sorted(quotas.items())}"
    return _Side(table, select, False, key), _Side(table, select, True, key)


class _Side(Table):
    def __init__(self, source: Table, select: _Select, held_out: bool, key: str) -> None:
        self._source, self._select, self._held_out, self._key = source, select, held_out, key
        self.name = f"the held-out part of {source.name}" if held_out else source.name
        self.columns, self.notes = source.columns, []

    def batches(self, size: int) -> Iterator[Rows]:
        """Batches are smaller than `size`, because the other side's rows are filtered out."""
        return self._select(self._source.batches(size), self._held_out)

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} {self._key} {self._held_out}"
