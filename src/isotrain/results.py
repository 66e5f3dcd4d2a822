"""What the commands return."""

from dataclasses import dataclass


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
