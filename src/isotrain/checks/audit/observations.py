"""What a worker is asked to do, and what was seen while it did. Plain values, without torch."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PROBE_STEPS = 2
"""The first steps run without dropout and leave the weights alone, so gradients are comparable."""
STEPS_PER_EPOCH = 6
ENOUGH_STEPS = 2 * STEPS_PER_EPOCH
MOST_STEPS = 40

Vector = NDArray[np.float64]
Draws = dict[str, int]
"""For each generator that was drawn from, a fingerprint of where in its stream that was."""


@dataclass(frozen=True)
class Replay:
    """Makes one worker start from the weights of several, and train on their rows."""

    weights: Path
    epoch: int | None
    """The number of the loop over a loader whose first batches are replaced."""
    batches: list[list[bytes]]


@dataclass(frozen=True)
class Assignment:
    script: Path
    arguments: list[str]
    rank: int
    workers: int
    driver: int
    scratch: Path
    """Where the script may write freely."""
    folder: Path
    """Where the workers of this pass meet."""
    replay: Replay | None = None
    whole_evaluations: bool = False

    @property
    def outcome(self) -> Path:
        return self.folder / f"outcome-{self.rank}"

    @property
    def log(self) -> Path:
        return self.folder / f"log-{self.rank}"

    @property
    def weights(self) -> Path:
        return self.folder / "weights"

    @property
    def created(self) -> Path:
        """Lists what the script made outside `scratch`."""
        return self.folder / "created"


@dataclass
class MicroBatch:
    rows: list[int]
    """Fingerprints of the model's input, without padding."""
    dropout: Draws = field(default_factory=dict)
    gradient: Vector | None = None
    """A sample of its own gradient, before anything is shared."""
    weightless: bool = False
    """Its loss was exactly zero, as is that of a filler that keeps workers in step."""


@dataclass
class Step:
    micro_batches: list[MicroBatch] = field(default_factory=list)
    weights: dict[str, tuple[int, float]] = field(default_factory=dict)
    """The fingerprint and norm of each parameter, before the step."""
    draws: Draws = field(default_factory=dict)
    """Those outside both the loader and the model."""
    gradient: Vector | None = None
    """A sample of what reached the optimiser, before clipping."""
    learning_rates: list[float] = field(default_factory=list)

    @property
    def counted(self) -> list[MicroBatch]:
        return [part for part in self.micro_batches if not part.weightless]

    @property
    def rows(self) -> list[int]:
        return [row for part in self.counted for row in part.rows]


@dataclass(frozen=True)
class Fetch:
    """One batch, as a loader made it."""

    process: int | None
    content: int
    draws: Draws
    items: list[bytes] | None


@dataclass
class Epoch:
    """One loop over a loader."""

    number: int
    dataset: tuple[int, int] | None = None
    """Its length and a fingerprint. Where two agree, an index means the same row in both."""
    indices: list[list[int]] = field(default_factory=list)
    """What the sampler asked for, including the batches that the audit skipped."""
    fetches: list[Fetch] = field(default_factory=list)
    skipped_rows: int = 0
    unbatched_rows: int = 0
    """Chosen by the sampler, but in no batch."""


@dataclass
class Evaluation:
    after_step: int
    epoch: Epoch | None
    batches: list[list[int]] = field(default_factory=list)
    exchanges: set[str] = field(default_factory=set)
    """Of "sum", "gather", "objects" and "barrier", those used before training went on."""
    summed: set[float] = field(default_factory=set)
    """The numbers that this worker added to sums."""
    cuts: dict[int, set[int]] = field(default_factory=dict)
    """After each batch, how many rows were cut off the end of gathered tensors."""

    @property
    def rows(self) -> list[int]:
        return [row for batch in self.batches for row in batch]

    @property
    def size(self) -> int:
        return len(self.rows) + (self.epoch.skipped_rows if self.epoch else 0)


@dataclass
class Trace:
    """All that one worker was seen to do."""

    steps: list[Step] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    """Those that fed training."""
    evaluations: list[Evaluation] = field(default_factory=list)
    weight_count: int = 0
    sharded: bool = False
    low_precision: bool = False


@dataclass(frozen=True)
class Failure:
    message: str
    refused: bool = False
    """The audit stopped the script, which can't be audited as it is."""
    after_skipping: bool = False


@dataclass(frozen=True)
class Observations:
    one: Trace
    many: list[Trace]
    replay: Trace | None = None

    @property
    def steps(self) -> list[tuple[Step, ...]]:
        """Each step of the several workers, by rank."""
        return list(zip(*(trace.steps for trace in self.many), strict=False))

    @property
    def sharded(self) -> bool:
        counts = {trace.weight_count for trace in [self.one, *self.many]} - {0}
        return len(counts) > 1 or any(trace.sharded for trace in self.many)
