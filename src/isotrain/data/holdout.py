"""--eval-fraction: hold out a seeded share of the rows, or the end of each long text."""

import random
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from isotrain.data.copies import BLANK, Hashes, copied, input_hashes, row_hashes
from isotrain.data.table import Rows, Table
from isotrain.data.views import BATCH_ROWS, Mask, Subset
from isotrain.errors import counted

_Numbers = NDArray[np.integer]
_SHORTEST_TAIL = 20
_LINE_START = re.compile(r"(?<=\n)(?=[^\n])")
_WORD_START = re.compile(r"(?<=\S)(?=\s)")


def split(
    table: Table,
    fraction: float,
    seed: int,
    strata: Callable[[Rows], list[str]],
    *,
    cut_texts: bool = False,
) -> tuple[Table, Table, list[str]]:
    """Return the training part, the held-out part, and notices.

    Each stratum gives up the same share of its rows, and keeps at least one for training. With
    `cut_texts`, a table with too few rows to spare one gives up the end of each text instead.
    """
    stratum_of, hashes, numbers = _survey(table, strata)
    sizes = np.bincount(stratum_of).tolist()
    quotas = _quotas(sizes, [numbers[name] for name in sorted(numbers)], fraction)
    name = f"the held-out part of {table.name}"
    if cut_texts and not any(quotas):
        notice = (
            f"{table.name} has too few texts to hold out whole ones, so the last "
            f"{fraction * 100:g}% of {'each' if len(hashes) > 1 else 'its'} text is held out."
        )
        head, tail = _Cut(table, fraction, table.name), _Cut(table, fraction, name, tail=True)
        return head, tail, [notice]

    held_out, notices = _draw(stratum_of, sizes, quotas, seed), []
    if copied(hashes[held_out], hashes[~held_out]).any():
        gathered = held_out.copy()
        copies = _gather_copies(gathered, hashes, stratum_of, quotas, seed)
        if _is_near(gathered, sum(quotas)):
            held_out = gathered
            outcome = f"Copies stay on one side of the split, which holds out {held_out.sum():,}."
        else:
            outcome = (
                "Holding out whole inputs would be far from --eval-fraction, so copies are on "
                "both sides."
            )
            whole = np.concatenate([row_hashes(rows) for rows in table.batches(BATCH_ROWS)])
            if copied(whole[held_out], whole[~held_out]).any():
                gathered = held_out.copy()
                _gather_copies(gathered, whole, stratum_of, quotas, seed)
                if _is_near(gathered, sum(quotas)):
                    held_out = gathered
                    outcome += " Those that also have the same label or answer stay on one side."
        notices.append(
            f"{table.name}: {counted(copies, 'row')} of {len(hashes):,} with the same input as an "
            f"earlier row. {outcome}"
        )
    return Subset(table, ~held_out), Subset(table, held_out, name), notices


def _survey(
    table: Table, strata: Callable[[Rows], list[str]]
) -> tuple[_Numbers, Hashes, dict[str, int]]:
    """Return each row's stratum as a number, each row's hash, and each stratum's number."""
    numbers: dict[str, int] = {}
    stratum_of, hashes = array("i"), array("Q")
    for rows in table.batches(BATCH_ROWS):
        stratum_of.extend(numbers.setdefault(name, len(numbers)) for name in strata(rows))
        hashes.frombytes(input_hashes(rows).tobytes())
    return np.frombuffer(stratum_of, np.intc), np.frombuffer(hashes, np.uint64), numbers


def _quotas(sizes: list[int], order: list[int], fraction: float) -> list[int]:
    quotas, owed = [0] * len(sizes), 0.0
    for stratum in order:
        # Carry the rounding error to the next stratum, so that the total is right.
        size = sizes[stratum]
        owed += size * fraction
        quotas[stratum] = max(0, min(round(owed), int(size * fraction) + 1, size - 1))
        owed -= quotas[stratum]
    return quotas


def _draw(stratum_of: _Numbers, sizes: list[int], quotas: list[int], seed: int) -> Mask:
    """Selection sampling, which meets each quota exactly. Stored runs depend on these draws."""
    generator, wanted, left = random.Random(seed), quotas.copy(), sizes.copy()

    def is_chosen(stratum: int) -> bool:
        chosen = generator.random() * left[stratum] < wanted[stratum]
        left[stratum] -= 1
        wanted[stratum] -= chosen
        return chosen

    return np.fromiter(map(is_chosen, stratum_of.data), bool, len(stratum_of))


def _is_near(held_out: Mask, wanted: int) -> bool:
    """Whether half to twice the wanted rows are held out, and at most a sixth of all too many."""
    return wanted / 2 <= int(held_out.sum()) <= wanted + min(wanted, len(held_out) / 6)


def _gather_copies(
    held_out: Mask, hashes: Hashes, stratum_of: _Numbers, quotas: list[int], seed: int
) -> int:
    """Change `held_out` so that copies are on one side. Returns the number of repeated rows."""
    index: type[np.integer] = np.int32 if len(hashes) < 2**31 else np.int64
    rows: _Numbers = np.argsort(hashes, kind="stable").astype(index)
    hashes = hashes[rows]
    is_first = np.concatenate([[True], hashes[1:] != hashes[:-1]]) | (hashes == BLANK)
    del hashes
    starts = np.flatnonzero(is_first).astype(index)
    counts = np.diff(starts, append=index(len(rows)))
    # Following the first row gives every input the same chance, however many copies it has.
    held_out[rows] = np.repeat(held_out[rows[starts]], counts)

    balance = _Balance(stratum_of, held_out, quotas)
    order = np.arange(len(starts), dtype=index)
    np.random.RandomState(seed % 2**32).shuffle(order)
    # Large groups move first, so that small ones can make up for what is left.
    order = order[np.argsort(-counts[order], kind="stable")]
    moved = True
    while moved:
        moved = False
        for group in order:
            if not balance.uneven:
                break
            members = rows[starts[group] : starts[group] + counts[group]]
            moved |= balance.move_if_better(members)
    return len(rows) - len(starts)


class _Balance:
    """Moves groups of rows across the split while that brings the strata nearer their quotas."""

    def __init__(self, stratum_of: _Numbers, held_out: Mask, quotas: list[int]) -> None:
        self._stratum_of, self._held_out, self._quotas = stratum_of, held_out, quotas
        self._sizes = np.bincount(stratum_of).tolist()
        self._held = np.bincount(stratum_of[held_out], minlength=len(quotas)).tolist()
        self._total, self._wanted = sum(self._held), sum(quotas)
        self._forbidden = 4 * len(held_out) ** 2
        self.uneven = sum(held != quota for held, quota in zip(self._held, quotas, strict=True))

    def move_if_better(self, members: _Numbers) -> bool:
        sign = -1 if self._held_out[members[0]] else 1
        counts = Counter(self._stratum_of[members].tolist())
        held = {stratum: self._held[stratum] + sign * count for stratum, count in counts.items()}
        total = self._total + sign * len(members)
        before = {stratum: self._held[stratum] for stratum in held}
        if self._cost(held, total) >= self._cost(before, self._total):
            return False
        self._held_out[members], self._total = sign > 0, total
        for stratum, count in held.items():
            quota = self._quotas[stratum]
            self.uneven += (count != quota) - (before[stratum] != quota)
            self._held[stratum] = count
        return True

    def _cost(self, held: dict[int, int], total: int) -> int:
        """Squared errors. A stratum without training rows is worst, and then an empty part."""
        cost = (total - self._wanted) ** 2 + self._forbidden * (total == 0)
        for stratum, count in held.items():
            cost += 2 * (count - self._quotas[stratum]) ** 2
            cost += 2 * self._forbidden * (count == self._sizes[stratum])
        return cost


class _Cut(Table):
    """Each text without its last `fraction`, or with `tail`, only that end of it."""

    def __init__(self, source: Table, fraction: float, name: str, *, tail: bool = False) -> None:
        self._source, self._fraction, self._tail = source, fraction, tail
        self.name, self.columns, self.notes = name, source.columns, []

    def batches(self, size: int) -> Iterator[Rows]:
        for rows in self._source.batches(size):
            parts = [_cut(text, self._fraction)[self._tail] for text in rows.columns["text"]]
            kept = [i for i, part in enumerate(parts) if part or not self._tail]
            if kept:
                yield Rows(rows.columns | {"text": parts}, rows.places).take(kept)

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} cut at {self._fraction} {self._tail}"


def _cut(text: object, fraction: float) -> tuple[object, str]:
    """Cut a text in two, at a new line if one is near, or else between words."""
    if not isinstance(text, str) or (length := int(len(text) * fraction)) < _SHORTEST_TAIL:
        return text, ""
    start = len(text) - length
    found = _LINE_START.search(text, start, start + length // 10)
    found = found or _WORD_START.search(text, start, start + length // 2)
    position = found.start() if found else start
    return text[:position], text[position:]
