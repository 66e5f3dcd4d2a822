"""What the commands return."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class TrainResult:
    output_dir: str
    model_dir: str
    steps: int
    """The number of steps taken. It is fewer than planned if the run stopped early."""
    exported_step: int
    """The step whose weights are in `model_dir`: the last, or the best."""
    metrics: dict[str, float]
    """`loss` and every `eval_*` metric at `exported_step`."""
    trained: bool
    """False if the run had already finished, so this call trained nothing."""
    sha256: dict[str, str]
    """With `exact`, the SHA-256 of each weights file in `model_dir`, by file name."""


TrialStatus = Literal["finished", "stopped early", "diverged", "failed"]


@dataclass(frozen=True)
class TrialResult:
    output_dir: str
    """The trial's run folder."""
    settings: dict[str, Any]
    """The values that it tried. None stands for an option that was left out."""
    status: TrialStatus
    score: float | None
    """The sweep's metric at `step`. None if it is undefined, or the trial diverged or failed."""
    step: int | None
    """The step that was exported or, for a trial that was stopped early, would have been."""
    total_steps: int
    metrics: dict[str, float | None]
    """Every `eval_*` metric at `step`."""
    reason: str | None
    """Why the trial has no score."""


@dataclass(frozen=True)
class SweepResult:
    output_dir: str
    metric: str
    """The name of the score in a trial's `metrics`, such as "eval_loss"."""
    higher_is_better: bool
    best: str | None
    """The best run's folder. None if no trial finished with a score."""
    report: str | None
    trials: list[TrialResult]
    """The best comes first."""
    warnings: list[str]
    """Why the trials' scores are not comparable, if they are not."""


@dataclass(frozen=True)
class PrepareResult:
    output: str
    """The corpus's folder or URL, to give as `train_data`."""
    tokens: int
    documents: int
    shards: int
    prepared: bool
    """False if the corpus was finished already, so this call wrote nothing."""


@dataclass(frozen=True)
class LaunchResult:
    metrics: dict[str, Any]
    """The metrics that the function reported last, or an empty dict if it reported none."""
    history: list[dict[str, Any]]
    """All reported metrics in order, including those from before the checkpoint of a resume."""
    checkpoint: str | None
    """The path or URL of the latest checkpoint that was saved or resumed from."""
    value: Any
    """What the function returned on rank 0."""


@dataclass(frozen=True)
class Alternative:
    options: dict[str, Any]
    """The options to change. One that is None is to be left out."""
    peak_bytes: int
    pass_tokens: int
    """Passes grow to fill the memory, so a smaller model need not have a lower peak."""
    changes_model: bool


@dataclass(frozen=True)
class PlanResult:
    fits: bool
    peak_bytes: int
    """The estimated peak memory of one worker."""
    parts: dict[str, int]
    """What `peak_bytes` is made of."""
    available_bytes: int
    """The memory that one worker has."""
    device: str
    workers: int
    strategy: str
    precision: str
    pass_tokens: int
    """The tokens in a worker's largest pass."""
    parameters: int
    trained_parameters: int
    alternatives: list[Alternative]
    """If the run doesn't fit, ways to make it fit. Those that keep the model come first."""
    notes: list[str]
    """What was assumed, and what the estimate leaves out."""


@dataclass(frozen=True)
class ReplayedRow:
    place: str
    """Where the row is in the training data, such as "train.csv, line 12"."""
    last_place: str | None
    """If the row is a block that joins several texts, where the last of them is."""
    example: int
    """The row's number among the run's tokenised examples, counted from 0."""
    loss: float | None
    """The row's part of the step's loss. The parts add up to it."""
    loss_per_target: float | None
    tokens: int
    excerpt: str


@dataclass(frozen=True)
class StepDifference:
    step: int
    detail: str
    layout: str
    """The workers that took this step in the run."""


@dataclass(frozen=True)
class ReplayResult:
    matches: bool
    verdict: Literal[
        "identical", "equal within rounding", "diverged", "different", "not comparable"
    ]
    step: int
    """The step that was asked for, or an earlier one if the replay diverged there."""
    first_step: int
    """The first step that was taken again."""
    loss: float
    grad_norm: float
    state_hash: str | None
    logged: dict[str, Any] | None
    """The step's line in metrics.jsonl."""
    first_difference: StepDifference | None
    environment: list[str]
    """How this replay's hardware and software differ from the run's."""
    notes: list[str]
    rows: list[ReplayedRow]
    """The step's rows, with the largest part of the loss first."""
