"""Format metrics, speed and users' text for output."""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from isotrain.events import share_of_peak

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

    def __init__(self, completed_steps: int, total_steps: int, unit: str = "token") -> None:
        self.completed_steps, self.total_steps, self._unit = completed_steps, total_steps, unit
        self._recent: deque[Mapping[str, Any]] = deque(
            maxlen=min(_RECENT_STEPS, max(0, total_steps - completed_steps) // 10 + 1)
        )

    def add(self, record: Mapping[str, Any]) -> None:
        self._recent.append(record)

    def describe(self) -> str:
        steps = len(self._recent)
        loss, tokens, seconds = (
            sum(record[name] for record in self._recent) for name in ("loss", "tokens", "seconds")
        )
        left = (self.total_steps - self._recent[-1]["step"]) * seconds / steps
        parts = [f"loss {loss / steps:.4f}", f"{tokens / max(seconds, 1e-9):,.0f} {self._unit}s/s"]
        if (share := share_of_peak(self._recent)) is not None:
            parts.append(f"{share:.1%} of peak")
        seen = f"{_amount(self._recent[-1]['tokens_seen'])} {self._unit}s seen"
        return ", ".join([*parts, f"{duration(left)} left", seen])


def _amount(count: int) -> str:
    """Three digits and a suffix as --max-tokens takes it, such as 1.54M."""
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**each for each in range(1, 5))
    return f"{rounded / 1000**power:g}{' KMBT'[power]}".strip()


def _figure(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
