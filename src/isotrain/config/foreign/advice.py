"""What to tell a user about an option of another trainer, and how to read that option's value."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Settings = Mapping[str, Any]
"""All that the user gave, by name. A value is text, unless it is nested or came from Python."""


@dataclass(frozen=True)
class Advice:
    verdict: Literal["replace", "drop", "absent"]
    note: str = ""
    options: Mapping[str, object] = field(default_factory=dict)
    """The options to write instead. A value of `...` is for the user to fill in."""
    otherwise: str = "This command doesn't use it."
    """What to say if the command has no such options."""


Rule = Callable[[Any, Settings], Advice]
OFF = Advice("drop", "Empty or switched off.")


def replace(note: str = "", /, **options: object) -> Advice:
    return Advice("replace", note, options)


def drop(note: str) -> Advice:
    return Advice("drop", note)


def absent(note: str = "") -> Advice:
    return Advice("absent", note)


def word(value: object) -> str:
    """A scalar in lower case, and "" for anything else, whose text could be very long."""
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""


def number(value: object) -> float | None:
    try:
        found = float(word(value))
    except ValueError:
        return None
    return found if math.isfinite(found) else None


def count(value: object) -> int | None:
    found = number(value)
    return int(found) if found and found >= 1 and found.is_integer() else None


def is_on(value: object) -> bool:
    if isinstance(value, str | int | float):
        return word(value) not in ("", "false", "no", "off", "none") and number(value) != 0
    return bool(value) if isinstance(value, list | tuple | dict | None) else True


def first(settings: Settings, *names: str) -> Any:
    return next((settings[name] for name in names if settings.get(name) is not None), None)
