"""Format metrics, speed and users' text for output."""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RECENT_STEPS = 50


def printable(text: str) -> str:
    """Escape the control codes in `text`. It may come from a data file, and terminals obey them."""
    return _CONTROL_CODES.sub(lambda match: repr(match[0])[1:-1], text)


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    parts = {name: f"{name} {_figure(value)}" for name, value in metrics.items()}
    if parts.pop("majority_accuracy", None):
        parts["accuracy"] += f" (majority class {_figure(metrics['majority_accuracy'])})"
    return ", ".join(parts.values())


def strict_json(value: object) -> str:
    """Return `value` as JSON, with null for NaN and infinity, which JSON does not allow."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


class StepAverages:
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
