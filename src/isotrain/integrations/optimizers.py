"""The settings that a user's optimisers were made with. Loading a checkpoint overwrites them."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from isotrain.runs.resume import changed_settings

Groups = list[dict[str, Any]]
"""The settings of each parameter group, as plain values."""

_OTHERS = "weight_decay", "betas", "eps", "momentum"
_first_seen: WeakKeyDictionary[Any, Groups] = WeakKeyDictionary()


def starting_settings(optimizers: Iterable[Any], *, in_loop: bool = False) -> Groups:
    """Call this before a schedule or a checkpoint moves them. Later calls give the same answer.

    `in_loop` means that the user's loop has begun, and may have set a rate by hand.
    """
    groups = []
    for optimizer in optimizers:
        while hasattr(optimizer, "optimizer"):  # Accelerate wraps it on each `prepare`.
            optimizer = optimizer.optimizer
        if optimizer not in _first_seen:
            _first_seen[optimizer] = [
                _settings(optimizer, group, in_loop) for group in optimizer.param_groups
            ]
        groups += _first_seen[optimizer]
    return groups


def changed_groups(saved: Groups, current: Groups) -> dict[str, str]:
    """Describe each setting's first change. Groups that only one side has were added later."""
    changes: dict[str, str] = {}
    for number, (old, new) in enumerate(zip(saved, current, strict=False)):
        label = f"{{}} of parameter group {number}" if number else "{}"
        for name, line in changed_settings(old, new, label.format).items():
            changes.setdefault(name, line)
    return changes


def _settings(optimizer: Any, group: dict[str, Any], in_loop: bool) -> dict[str, Any]:
    # A scheduler sets `lr` as soon as it is made, often to 0, and keeps the user's value.
    key = next((key for key in ("max_lr", "initial_lr") if key in group), "lr")
    values = {"learning_rate": group.get(key)} | {n: group[n] for n in _OTHERS if n in group}
    if in_loop and key == "lr" and _plain(group.get(key)) != _plain(optimizer.defaults.get(key)):
        del values["learning_rate"]  # It is unknown, and a wrong one would refuse every resume.
    plain = {name: _plain(value) for name, value in values.items()}
    return {"optimizer": type(optimizer).__name__} | plain


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    # Rounded, since 0.1 * 3 and 0.3 are the same setting.
    return float(f"{float(value):.12g}") if hasattr(value, "__float__") else None
