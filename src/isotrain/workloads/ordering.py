"""Choose a run's stream of rows, and count the rows and tokens that its steps take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from isotrain.engine.mixture import MixedSource, Mixture, proportions
from isotrain.engine.order import Indices, RowOrder, Shuffle
from isotrain.engine.seeds import derive
from isotrain.errors import InputError
from isotrain.runs.record import RunRecord, SourceUse

_ROWS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class TrainingSource:
    use: SourceUse
    lengths: Callable[[Indices], Indices]

    @cached_property
    def tokens(self) -> int:
        last = self.use.rows - 1
        if self.use.span_rows:
            return last * self._length(0) + self._length(last)
        return sum(int(self.lengths(rows).sum()) for rows in _in_parts(self.use.rows))

    def tokens_in(self, drawn: int, shuffle: Shuffle) -> int:
        """The tokens in the first `drawn` rows, over all epochs."""
        epochs, rest = divmod(drawn, self.use.rows)
        if self.use.span_rows:  # Too many blocks to visit, and only one of them can be short.
            return epochs * self.tokens + rest * self._length(0)
        parts = (shuffle.at(positions, epochs) for positions in _in_parts(rest))
        return epochs * self.tokens + sum(int(self.lengths(rows).sum()) for rows in parts)

    def _length(self, row: int) -> int:
        return int(self.lengths(np.array([row]))[0])


@dataclass(frozen=True)
class DataOrder:
    """See `RunRecord.sources` and `RunRecord.mixed_after`."""

    sources: list[SourceUse]
    mixed_after: int | None
    batch_size: int
    seed: int

    @classmethod
    def of(cls, record: RunRecord, rows: int) -> Self:
        """`rows` is used only for older runs, which list no source."""
        only = SourceUse(name="", content=record.fingerprints["train_data"] or "", rows=rows)
        recipe = record.recipe
        return cls(
            record.sources or [only], record.mixed_after, recipe.global_batch_size, recipe.seed
        )

    @cached_property
    def in_use(self) -> list[SourceUse]:
        return [source for source in self.sources if source.weight]

    @cached_property
    def stream(self) -> RowOrder | Mixture:
        if self.mixed_after is None:
            only = self.sources[0]
            return RowOrder(only.rows, self.batch_size, self.seed, span_rows=only.span_rows)
        mixed = [MixedSource(s.name, s.weight, self.shuffle(s), s.drawn) for s in self.in_use]
        return Mixture(mixed, self.batch_size, self.mixed_after)

    def shuffle(self, source: SourceUse) -> Shuffle:
        # The first source has the order that it has alone, so a branch can add others to it.
        seed = derive(self.seed, "source", source.order) if source.order else self.seed
        return Shuffle(source.rows, seed, source.span_rows)

    def drawn(self, step: int) -> list[int]:
        """The rows that each source in use has given by the end of `step`."""
        if isinstance(self.stream, Mixture):
            return list(self.stream.drawn(step).tolist())
        epochs, steps = divmod(step, self.stream.steps_per_epoch)
        return [epochs * self.stream.rows + steps * self.batch_size]

    def last_step_of(self, epochs: int) -> int:
        return (self.mixed_after or 0) + epochs * self.stream.steps_per_epoch

    def step_reaching(self, tokens: int, after: int, sources: Sequence[TrainingSource]) -> int:
        """The first step by whose end the steps that follow `after` have had `tokens` tokens."""
        if tokens <= 0:
            return after
        pairs = list(zip(sources, map(self.shuffle, self.in_use), strict=True))

        def seen(step: int) -> int:
            counts = zip(pairs, self.drawn(step), strict=True)
            return sum(source.tokens_in(drawn, shuffle) for (source, shuffle), drawn in counts)

        shares = proportions([source.weight for source in self.in_use])
        mean = sum(share * s.tokens / s.use.rows for share, s in zip(shares, sources, strict=True))
        if not mean:
            raise InputError("The rows have no tokens for --max-tokens to count. Give --max-steps.")
        # Counting visits up to an epoch of rows, so search outwards from a close guess.
        wanted, stride = seen(after) + tokens, 1
        low = high = after + max(1, int(tokens / mean / self.batch_size))
        while low > after and seen(low) >= wanted:
            low, high, stride = max(after, low - stride), low, 2 * stride
        while seen(high) < wanted:
            low, high, stride = high, high + stride, 2 * stride
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if seen(middle) >= wanted else (middle, high)
        return high


def arrange(
    sources: list[SourceUse],
    batch_size: int,
    seed: int,
    *,
    mixed: bool,
    previous: RunRecord | None = None,
) -> DataOrder:
    """In a branch, each source that `previous` knows goes on from its place there."""
    _refuse_copies(sources)
    if previous is None or previous.origin is None:
        numbered = [source.model_copy(update={"order": n}) for n, source in enumerate(sources)]
        return DataOrder(numbered, 0 if mixed else None, batch_size, seed)

    first = previous.fingerprints["train_data"]
    before = DataOrder.of(previous, next((s.rows for s in sources if s.content == first), 1))
    was_mixed = getattr(previous.recipe, "mix", None) is not None
    same_data = was_mixed == mixed and shares_of(before.in_use) == shares_of(sources)
    step = previous.origin.step
    unchanged = same_data and before.batch_size == batch_size
    # The sources that are no longer in use come last, and keep their places.
    places = {} if unchanged else dict(enumerate(before.drawn(step)))
    known = {
        source.content: {"order": source.order, "drawn": places.get(number, source.drawn)}
        for number, source in enumerate(before.sources)
    }
    for source in sources:
        known.setdefault(source.content, {"order": len(known)})
    kept = {source.content for source in sources}
    retired = [s.model_copy(update={"weight": 0}) for s in before.sources if s.content not in kept]
    placed = [source.model_copy(update=known[source.content]) for source in [*sources, *retired]]
    return DataOrder(placed, before.mixed_after if unchanged else step, batch_size, seed)


def shares_of(sources: Sequence[SourceUse]) -> list[tuple[str, str]]:
    """What identifies a mixture: each source's content, with its share as a fraction."""
    shares = proportions([source.weight for source in sources])
    return [(source.content, str(share)) for source, share in zip(sources, shares, strict=True)]


def describe_repeats(record: RunRecord) -> list[str]:
    """Say how many times the run goes through each source of its mixture."""
    order = DataOrder.of(record, 0)
    shares = proportions([source.weight for source in order.in_use])
    counts = zip(order.in_use, shares, order.drawn(record.total_steps), strict=True)
    return [
        f"{source.name} gives {float(share) * 100:.4g}% of each step. Its {source.rows:,} examples "
        f"will be seen {_times(drawn / source.rows)} times{' in all' * bool(source.drawn)}."
        for source, share, drawn in counts
    ]


def _times(count: float) -> str:
    small = np.format_float_positional(count, 2, fractional=False, trim="-")
    return f"{count:,.2f}" if count >= 0.1 else small


def _refuse_copies(sources: Sequence[SourceUse]) -> None:
    first: dict[str, SourceUse] = {}
    for source in sources:
        if (earlier := first.setdefault(source.content, source)) is not source:
            raise InputError(
                f"{earlier.name} and {source.name} hold the same data. Give it to --mix once, "
                "with the sum of their weights."
            )


def _in_parts(count: int) -> Iterator[Indices]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))
