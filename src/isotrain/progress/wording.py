"""Figures as people read them."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from isotrain.events import Evaluated, TrainingStarted

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RECENT_STEPS = 50


def printable(text: str) -> str:
    """Users' text can hold escape codes, which a terminal would obey."""
    return _CONTROL_CODES.sub(lambda match: repr(match[0])[1:-1], text)


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    parts = {name: f"{name} {_figure(value)}" for name, value in metrics.items()}
    if parts.pop("majority_accuracy", None):
        parts["accuracy"] += f" (majority class {_figure(metrics['majority_accuracy'])})"
    return ", ".join(parts.values())


def describe_evaluation(event: Evaluated) -> str:
    return f"Evaluation at step {event.step}: {describe_metrics(event.metrics)}"


def describe_start(event: TrainingStarted) -> str:
    workers, threads = event.workers, event.threads_per_worker
    each = f"{threads} thread{'s' * (threads > 1)}{' each' * (workers > 1)}"
    return f"Training on {workers} worker{'s' * (workers > 1)} with {each}."


class Pace:
    """Loss, speed and time left, averaged over recent steps."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self._recent: deque[Mapping[str, Any]] = deque(
            maxlen=min(_RECENT_STEPS, total_steps // 10 + 1)
        )

    def add(self, record: Mapping[str, Any]) -> None:
        self._recent.append(record)

    def describe(self) -> str:
        steps = len(self._recent)
        loss, tokens, seconds = (
            sum(record[name] for record in self._recent) for name in ("loss", "tokens", "seconds")
        )
        left = (self.total_steps - self._recent[-1]["step"]) * seconds / steps
        speed = tokens / max(seconds, 1e-9)
        return f"loss {loss / steps:.4f}, {speed:,.0f} tokens/s, {_duration(left)} left"


def _figure(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
