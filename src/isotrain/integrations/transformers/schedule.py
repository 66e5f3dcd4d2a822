"""The learning-rate schedule that Trainer makes from its arguments, which a resume may change."""

import json
from collections.abc import Mapping
from typing import Any

from transformers import SchedulerType, Trainer

from isotrain.integrations.steps import NEW_RUN, announce
from isotrain.runs.resume import changed_settings, check_resume

_TYPE = "lr_scheduler_type"
# A checkpoint holds these schedules' settings. Of the others, it holds only the step.
_RESTORED = "reduce_lr_on_plateau", "greedy"


def schedule_settings(trainer: Trainer) -> dict[str, Any]:
    """These are empty for a user's own schedule, which ignores the arguments."""
    if not trainer._created_lr_scheduler:
        return {}
    args = trainer.args
    options = json.dumps(args.lr_scheduler_kwargs or {}, sort_keys=True, default=str)
    return {
        _TYPE: SchedulerType(args.lr_scheduler_type).value,
        "lr_scheduler_kwargs": options,
        "warmup_steps": args.warmup_steps,
    }


def check_schedule(saved: Mapping[str, Any], trainer: Trainer) -> None:
    """Announce a change that takes effect, and refuse one that the checkpoint would overwrite."""
    current = schedule_settings(trainer)
    changes = changed_settings(saved, current)
    if saved.get(_TYPE) in _RESTORED or current.get(_TYPE) in _RESTORED:
        check_resume(changes, "The checkpoint", NEW_RUN)
    if changes:
        announce(
            f"The schedule has changed: {'; '.join(changes.values())}. The learning rate follows "
            "the new one after the next step, so the model will differ from an unbroken run's."
        )
