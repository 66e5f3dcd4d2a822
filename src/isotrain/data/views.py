"""Views of a table: a selection of renamed columns, and a seeded train/held-out split."""

import random
from collections import Counter
from collections.abc import Callable, Iterator

from isotrain.data.table import Rows, Table

BATCH_ROWS = 1024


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

    def held_out() -> Callable[[Rows], list[bool]]:
        # Selection sampling gives exact counts in one pass, without holding the rows in memory.
        generator, wanted, left = random.Random(seed), quotas.copy(), sizes.copy()

        def draw(stratum: str) -> bool:
            chosen = generator.random() * left[stratum] < wanted[stratum]
            left[stratum] -= 1
            wanted[stratum] -= chosen
            return chosen

        return lambda rows: [draw(stratum) for stratum in strata(rows)]

    key = f"{fraction} {seed} {sorted(quotas.items())}"
    return _Side(table, held_out, False, key), _Side(table, held_out, True, key)


class _Side(Table):
    def __init__(
        self,
        source: Table,
        marker: Callable[[], Callable[[Rows], list[bool]]],
        side: bool,
        key: str,
    ) -> None:
        self._source, self._marker, self._side, self._key = source, marker, side, key
        self.name = f"the held-out part of {source.name}" if side else source.name
        self.columns, self.notes = source.columns, []

    def batches(self, size: int) -> Iterator[Rows]:
        """Batches are smaller than `size`, because the other side's rows are filtered out."""
        mark = self._marker()
        for rows in self._source.batches(size):
            if positions := [i for i, held in enumerate(mark(rows)) if held == self._side]:
                yield rows.take(positions)

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} {self._key} {self._side}"
