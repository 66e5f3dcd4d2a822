"""Track the best evaluation so far, and decide when to stop early."""

import math
from dataclasses import dataclass, replace

from isotrain.runs.checkpoints import EvaluationState


@dataclass(frozen=True)
class BestMetric:
    metric: str
    higher_is_better: bool
    patience: int | None

    def update(
        self, state: EvaluationState, step: int, metrics: dict[str, float]
    ) -> EvaluationState:
        value = metrics[self.metric]
        sign = 1 if self.higher_is_better else -1
        best = state.best_value
        if math.isfinite(value) and (best is None or sign * value > sign * best):
            return EvaluationState(best_step=step, best_value=value)
        return replace(state, evaluations_since_best=state.evaluations_since_best + 1)

    def should_stop(self, state: EvaluationState) -> bool:
        return self.patience is not None and state.evaluations_since_best >= self.patience
