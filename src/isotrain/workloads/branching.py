"""Check a new branch against the run that it starts from, and say what changes."""

from collections.abc import Iterable

import numpy as np

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import CustomRecipe
from isotrain.engine.schedule import Schedule
from isotrain.errors import InputError
from isotrain.runs.record import RunRecord
from isotrain.runs.saved import SavedStep
from isotrain.workloads.base import Preparation

# A checkpoint's weights and optimiser state have a meaning only under these.
_FIXED = {*ModelChoice.model_fields, "task", "optimizer", "seed", "exact", "pooling", "head_ids"}
# These reach a step through its rate, or not at all.
_PLANNING = {
    *("epochs", "max_steps", "max_tokens", "branch_from"),
    *("learning_rate", "min_learning_rate", "lr_scheduler"),
    *("warmup_steps", "warmup_ratio", "decay_steps"),
    *("eval_data", "eval_fraction", "eval_split", "eval_steps"),
    *("best_metric", "higher_is_better", "early_stopping", "unseen_labels"),
}
_STEPS_COMPARED = 1000
_UNPLANNED = "the branch is not the run that it would be if it had been planned from the start"


def may_branch(changed: Iterable[str]) -> bool:
    return _FIXED.isdisjoint(changed)


def check_branch(parent: SavedStep, wanted: RunRecord, preparation: Preparation) -> list[str]:
    """Raise InputError if `wanted` can't go on from the checkpoint. Returns notices.

    It also notes in `wanted.origin` whether the branch equals a planned run.
    """
    before, step = parent.record, parent.checkpoint.step
    changes = before.differences(wanted)
    if refused := [line for name, line in changes.items() if name in _FIXED]:
        lines = "".join(f"  {line}\n" for line in refused)
        raise not_a_branch(parent, f"these differ:\n{lines}Give them the earlier values.")
    preparation.check_branch(parent)
    notices = [f"Branching from step {step:,} of {parent.run}."]
    if step == before.final_step and (best := before.exported_step or step) != step:
        notices.append(
            f"That run's model is from step {best:,}, its best. To go on from there, give "
            f"--branch-from {before.checkpoints(parent.run).folder_of(best)}."
        )

    departures = _departures(parent, wanted, changes)
    assert wanted.origin is not None
    wanted.origin.as_planned = not departures
    notices += departures
    known = {source.content for source in before.sources} | {before.fingerprints["train_data"]}
    notices += [
        f"{source.name} gives examples that the earlier run did not have, so it is read from its "
        "start. If it is the same data, give the options that it was read and split with."
        for source in wanted.sources
        if source.content not in known
    ]
    if wanted.mixed_after and wanted.recipe.epochs:
        notices.append(
            f"--epochs {wanted.recipe.epochs} counts from step {wanted.mixed_after:,}, after which "
            "the data or the batch size changes."
        )
    if wanted.recipe.best_metric:
        notices.append("The best step is chosen among the branch's own evaluations.")
    return notices


def _departures(parent: SavedStep, wanted: RunRecord, changes: dict[str, str]) -> list[str]:
    """Say in what the steps so far were not those of a run with the branch's recipe."""
    before, step, found = parent.record, parent.checkpoint.step, []
    old, new = (Schedule(record.recipe, record.total_steps) for record in (before, wanted))
    # Step 2 tells two warm-ups apart, however short they are.
    earlier = {min(2, step), *np.linspace(1, step, _STEPS_COMPARED).astype(int).tolist()}
    if any(old.rate(each) != new.rate(each) for each in earlier):
        found.append(
            "The steps so far had other learning rates than this schedule gives them, so "
            f"{_UNPLANNED}. The rate goes from {old.rate(step):.3g} to {new.rate(step + 1):.3g}."
        )
    if settings := [line for name, line in changes.items() if name not in _PLANNING]:
        found.append(
            f"The steps so far had other settings, so {_UNPLANNED}: {'; '.join(settings)}."
        )
    if not found and before.origin and not before.origin.as_planned:
        found.append(
            f"The steps up to {before.origin.step:,} had other rates or settings, so {_UNPLANNED}."
        )
    return found


def not_a_branch(parent: SavedStep, reason: str) -> InputError:
    remedy = "give it as --model, without --branch-from"
    if isinstance(parent.record.recipe, CustomRecipe):
        remedy = "load them in your model function, and leave out branch_from"
    return InputError(
        f"A branch goes on with the model and the optimiser of {parent.checkpoint.folder}, but "
        f"{reason} To start from its weights alone, {remedy}."
    )
