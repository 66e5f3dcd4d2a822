"""What the commands return."""

from dataclasses import dataclass
from typing import Any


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
