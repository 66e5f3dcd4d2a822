"""Values that the starting model gives for each row, such as DPO's reference log-probabilities.

They are computed before step 1 and kept in the run folder, so no second model is ever held.
"""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.engine.evaluation import evaluate
from isotrain.engine.feed import Examples, Feed, in_windows
from isotrain.engine.order import Draw, Indices, Stream
from isotrain.errors import StoppedError
from isotrain.events import Activity, Listener
from isotrain.runs.storage import Folder
from isotrain.strategies.base import Strategy
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.workers import group

_FOLDER = "reference"
_WINDOW = 256
"""Progress is shown after each window of this many rows."""
Values = NDArray[np.float32]


@dataclass(frozen=True)
class WithReference:
    """Examples that each have their row of `values` under the key "reference"."""

    examples: Examples
    values: Values

    @property
    def name(self) -> str:
        return self.examples.name

    def __len__(self) -> int:
        return len(self.examples)

    def lengths(self, rows: Indices) -> Indices:
        return self.examples.lengths(rows)

    def target_counts(self, rows: Indices) -> NDArray[np.float64] | None:
        return self.examples.target_counts(rows)

    def read(self, draw: Draw) -> list[Any]:
        pairs = zip(self.examples.read(draw), self.values[draw.rows], strict=True)
        return [example | {"reference": values} for example, values in pairs]

    def collate(self, items: list[Any], draw: Draw) -> Any:
        return self.examples.collate(items, draw)


def compute_reference(
    forward: Callable[[Any, PassInfo], LossOutput],
    feed: Feed,
    emit: Listener,
    cancelled: Callable[[], bool] = lambda: False,
) -> Values:
    """All workers call this. A row that the feed's stream never draws gets NaN."""
    result = evaluate(
        forward,
        feed,
        cancelled=cancelled,
        on_progress=lambda done: emit(
            Activity("Running the starting model as the reference", done)
        ),
        splits=feed.sharing.free_cut,
    )
    if result is None:
        raise StoppedError("Stopped before training began. Run the same command again to start.")
    found = result.outputs["reference"].float().numpy()
    values = np.full((len(feed.examples), *found.shape[1:]), np.nan, np.float32)
    values[result.rows] = found
    return values


@dataclass(frozen=True)
class References:
    """Use this while `strategy` still has the starting weights."""

    strategy: Strategy
    run: Folder
    fingerprint: str
    emit: Listener
    cancelled: Callable[[], bool] = lambda: False
    stores: bool = True

    def added_to(self, feed: Feed) -> Feed:
        """All workers call this together."""
        name = f"{feed.examples.name}-{self.fingerprint[:16]}.npz"
        values = group.on_first_worker(lambda: self._read(name))
        if values is None:
            rows = replace(feed.for_evaluation(feed.examples), stream=_rows_in_use(feed))
            self.strategy.objective.eval()
            values = compute_reference(self.strategy.forward, rows, self.emit, self.cancelled)
            self.strategy.objective.train()
            if self.stores:
                np.savez(content := io.BytesIO(), values=values)
                group.on_first_worker(lambda: (self.run / _FOLDER).write(name, content.getvalue()))
        return replace(feed, examples=WithReference(feed.examples, values))

    def _read(self, name: str) -> Values | None:
        """A file that is missing or fails its checksum is computed again."""
        try:
            values: Values = np.load(io.BytesIO((self.run / _FOLDER).read(name)))["values"]
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
            return None
        return values


@dataclass(frozen=True)
class _Subset:
    """Some rows of a dataset, in evaluation's windows."""

    rows: Indices

    @property
    def steps_per_epoch(self) -> int:
        return in_windows(self.rows, _WINDOW).steps_per_epoch

    def draw(self, step: int) -> Draw:
        positions = in_windows(self.rows, _WINDOW).draw(step)
        return replace(positions, rows=self.rows[positions.rows])


def _rows_in_use(feed: Feed) -> Stream:
    """A run that ends within its first epoch needs only the rows that it will reach."""
    if feed.last_step is None or feed.last_step >= feed.stream.steps_per_epoch:
        return in_windows(feed.examples, _WINDOW)
    steps = map(feed.stream.draw, range(1, feed.last_step + 1))
    return _Subset(np.unique(np.concatenate([draw.rows for draw in steps])))
