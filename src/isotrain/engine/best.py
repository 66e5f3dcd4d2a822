"""Which evaluation was the best so far, and whether to stop early."""

import math
from dataclasses import dataclass, replace

from isotrain.runs.checkpoints import EvaluationState


@dataclass(frozen=True)
class Selection:
    metric: str
    higher_is_better: bool
    patience: int | None

    def judge(
        self, standing: EvaluationState, step: int, metrics: dict[str, float]
    ) -> EvaluationState:
        value = metrics[self.metric]
        sign = 1 if self.higher_is_better else -1
        best = standing.best_value
        if math.isfinite(value) and (best is None or sign * value > sign * best):
            return EvaluationState(best_step=step, best_value=value)
        return replace(standing, evaluations_since_best=standing.evaluations_since_best + 1)

    def exhausted(self, standing: EvaluationState) -> bool:
        return self.patience is not None and standing.evaluations_since_best >= self.patience
