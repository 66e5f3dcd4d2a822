"""Write each step's and each evaluation's metrics to the log, and emit them as events."""

import math
import time
from collections import deque
from typing import Any

from isotrain.engine.mixture import Mixture
from isotrain.engine.order import Stream
from isotrain.engine.step import PendingResult, StepResult, StopSaveRequest
from isotrain.engine.utilization import Utilization
from isotrain.errors import DivergedError
from isotrain.events import Evaluated, Listener, StepFinished
from isotrain.runs.metrics import MetricsLog


class StepLogger:
    """Every worker has one, so that all notice divergence together. Only rank 0 has a `log`."""

    def __init__(
        self,
        stream: Stream,
        log: MetricsLog | None,
        emit: Listener,
        *,
        steps_in_flight: int,
        tokens_before: int = 0,
        utilization: Utilization | None = None,
    ) -> None:
        """Up to `steps_in_flight` steps may still be running on the GPU when the next starts.

        `tokens_before` counts the steps before the log's first, which a branch has from its parent.
        """
        self._stream = stream
        self._epochs_after = stream.after_step if isinstance(stream, Mixture) else 0
        self._log = log
        self._emit = emit
        self._steps_in_flight = steps_in_flight
        self._tokens_seen = tokens_before + (log.tokens_kept if log else 0)
        self._utilization = utilization
        self._pending: deque[PendingResult] = deque()
        self._clock = time.perf_counter()
        self.latest: dict[str, Any] = {}

    def add(self, pending: PendingResult) -> StopSaveRequest:
        """Queue a step. Returns the stop and save requests of the steps that were flushed."""
        self._pending.append(pending)
        return self.flush(keep=self._steps_in_flight)

    def flush(self, keep: int = 0) -> StopSaveRequest:
        """Log all but the newest `keep` steps. Raises DivergedError if one was not finite."""
        request = StopSaveRequest()
        while len(self._pending) > keep:
            result = self._pending.popleft().wait()
            self._record(result)
            request = StopSaveRequest(*map(max, request, result.request))
        return request

    def add_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._write({"step": step} | {f"eval_{name}": value for name, value in metrics.items()})
        self._emit(Evaluated(step, metrics))
        self._clock = time.perf_counter()

    def _record(self, result: StepResult) -> None:
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            raise DivergedError(
                f"Training diverged at step {result.step}: the loss is {result.loss:g} and the "
                f"gradient norm is {result.grad_norm:g}. Nothing from that step was saved, and "
                "earlier checkpoints are intact. Start a run with a lower --learning-rate, more "
                "--warmup-steps or --precision fp32."
            )
        started, self._clock = self._clock, time.perf_counter()
        self._tokens_seen += result.tokens
        record: dict[str, Any] = {
            "step": result.step,
            "epoch": round((result.step - self._epochs_after) / self._stream.steps_per_epoch, 6),
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "learning_rate": result.learning_rate,
            "tokens": result.tokens,
            "tokens_seen": self._tokens_seen,
            "seconds": round(self._clock - started, 6),
            **result.terms,
        }
        if result.tokens_by_source:
            record["tokens_by_source"] = dict(result.tokens_by_source)
        if self._utilization and self._log and record["seconds"]:
            record["mfu"] = self._utilization.of_step(result.step, record["seconds"])
        if result.state_hash:
            record["state_hash"] = result.state_hash
        self._write(record)
        self._emit(StepFinished(record))

    def _write(self, record: dict[str, Any]) -> None:
        self.latest |= record
        if self._log is not None:
            self._log.append(record)
