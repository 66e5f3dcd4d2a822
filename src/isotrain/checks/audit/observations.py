"""The values that the audit sends to its workers and gets back. None of them needs torch."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PROBE_STEPS = 2
"""The first steps run without dropout and leave the weights alone, so gradients are comparable."""
STEPS_PER_EPOCH = 6
ENOUGH_STEPS = 2 * STEPS_PER_EPOCH
MAX_STEPS = 40

Vector = NDArray[np.float64]
Draws = dict[str, int]
"""For each random generator that was used, by name, a fingerprint of its position in its stream."""


@dataclass(frozen=True)
class Replay:
    """Tells a single worker to use the starting weights and the rows of the multi-worker pass."""

    weights: Path
    epoch: int | None
    """The `Epoch.number` of the epoch whose first batches are replaced by `batches`."""
    batches: list[list[bytes]]


@dataclass(frozen=True)
class WorkerSpec:
    script: Path
    arguments: list[str]
    rank: int
    workers: int
    driver: int
    scratch: Path
    """Where the script may write freely."""
    folder: Path
    """The folder that the workers of this pass share, for their rendezvous, logs and results."""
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
        """A file that lists the paths that the script created outside `scratch`."""
        return self.folder / "created"


@dataclass
class MicroBatch:
    rows: list[int]
    """A fingerprint of each row of the model's input, ignoring padding."""
    dropout: Draws = field(default_factory=dict)
    gradient: Vector | None = None
    """A sample of this micro-batch's gradient, before any all-reduce."""
    zero_loss: bool = False
    """True for a filler: a batch whose loss is exactly zero, run to keep the workers in step."""


@dataclass
class Step:
    micro_batches: list[MicroBatch] = field(default_factory=list)
    weights: dict[str, tuple[int, float]] = field(default_factory=dict)
    """The fingerprint and norm of each parameter, before the step."""
    draws: Draws = field(default_factory=dict)
    """Random draws in the training loop itself, outside the loader and the model."""
    gradient: Vector | None = None
    """A sample of the gradient that reached the optimiser, before clipping."""
    learning_rates: list[float] = field(default_factory=list)

    @property
    def real_batches(self) -> list[MicroBatch]:
        return [part for part in self.micro_batches if not part.zero_loss]

    @property
    def rows(self) -> list[int]:
        return [row for part in self.real_batches for row in part.rows]


@dataclass(frozen=True)
class Fetch:
    """One batch as a DataLoader produced it: its process, fingerprint, draws and pickled rows."""

    process: int | None
    content: int
    draws: Draws
    items: list[bytes] | None


@dataclass
class Epoch:
    """One loop over a DataLoader, for training or for evaluation."""

    number: int
    dataset: tuple[int, int] | None = None
    """The dataset's length and fingerprint. Two epochs' indices are comparable if these match."""
    indices: list[list[int]] = field(default_factory=list)
    """The sampler's indices for each batch, including the batches that the audit skipped."""
    fetches: list[Fetch] = field(default_factory=list)
    skipped_rows: int = 0
    unbatched_rows: int = 0
    """The number of rows that the sampler chose but `drop_last` left out."""


@dataclass
class Evaluation:
    after_step: int
    epoch: Epoch | None
    batches: list[list[int]] = field(default_factory=list)
    collectives: set[str] = field(default_factory=set)
    """The kinds that were called before training went on: "sum", "gather", "objects", "barrier"."""
    summed: set[float] = field(default_factory=set)
    """The values that this worker passed to `all_reduce` or `reduce`."""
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
    """Everything that the hooks recorded in one worker."""

    steps: list[Step] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    """Only the epochs whose batches were trained on."""
    evaluations: list[Evaluation] = field(default_factory=list)
    weight_count: int = 0
    sharded: bool = False
    low_precision: bool = False


@dataclass(frozen=True)
class Failure:
    message: str
    refused: bool = False
    """True if the audit stopped the script because it can't be audited as written."""
    after_skipping: bool = False


@dataclass(frozen=True)
class Observations:
    one: Trace
    many: list[Trace]
    replay: Trace | None = None

    @property
    def steps(self) -> list[tuple[Step, ...]]:
        """The steps of the multi-worker pass, indexed by step and then by rank."""
        return list(zip(*(trace.steps for trace in self.many), strict=False))

    @property
    def sharded(self) -> bool:
        counts = {trace.weight_count for trace in [self.one, *self.many]} - {0}
        return len(counts) > 1 or any(trace.sharded for trace in self.many)
