"""Which settings may change when a run resumes. `train` and the adapters share this rule."""

from collections.abc import Callable, Mapping
from typing import Any

from isotrain.errors import InputError

CUT_SETTINGS = {"micro_batch_tokens", "micro_batch_size", "min_micro_batches", "device_type"}
"""These are layout, unless a run's cut into micro-batches is fixed."""
RESUMABLE_CHANGES = CUT_SETTINGS | {"numerics_version"}
"""These change how a step is split and what dropout draws, but not its rows or its loss."""

WAS_NOW = "{} was {}, now {}"
OTHER_MASKS = "The rows are the same, but dropout draws other masks from here on."
_OTHER_ROUNDING = (
    "The rows and dropout's masks are the same, but sums round differently from here on, so the "
    "weights will not have the bytes of an unbroken run."
)


def changed_settings(
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
    label: Callable[[str], str] = str,
    form: str = WAS_NOW,
) -> dict[str, str]:
    """Describe each changed setting, by name. Skip those added since `saved` was written."""
    return {
        name: form.format(label(name), *("not set" if v is None else v for v in (saved[name], new)))
        for name, new in current.items()
        if saved.get(name, new) != new
    }


def check_resume(changes: Mapping[str, str], holder: object, remedy: str) -> list[str]:
    """Raise InputError unless all `changes` are resumable. Returns a notice for each one."""
    if refused := [line for name, line in changes.items() if name not in RESUMABLE_CHANGES]:
        lines = "".join(f"  {line}\n" for line in refused)
        raise InputError(
            f"{holder} holds a run with other settings:\n{lines}To resume it, use the earlier "
            f"values. To train with the new ones, {remedy}."
        )
    # From 3 to 4, only the sums of exact runs changed.
    only_sums = WAS_NOW.format("numerics_version", 3, 4)
    return [f"{c}. {_OTHER_ROUNDING if c == only_sums else OTHER_MASKS}" for c in changes.values()]
