"""What the commands return."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TrainResult:
    output_dir: str
    model_dir: str
    steps: int
    """The last step, which is before the planned one if the run stopped early."""
    exported_step: int
    """The step whose weights are in `model_dir`: the last, or the best."""
    metrics: dict[str, float]
    """`loss` and every `eval_*` metric at `exported_step`."""
    trained: bool
    """False if the run had finished before, so that this call trained nothing."""
    sha256: dict[str, str]
    """With `exact`, the hash of each file of weights in `model_dir`, by name."""


@dataclass(frozen=True)
class LaunchResult:
    metrics: dict[str, Any]
    """The last report, or an empty dict."""
    history: list[dict[str, Any]]
    """Every report in order. After a resume, it begins with those up to the checkpoint's."""
    checkpoint: str | None
    """The path or URL of the latest checkpoint that was saved or resumed from."""
    value: Any
    """What the function returned on rank 0."""
