"""Check a new branch against the run that it starts from, and say what changes."""

import numpy as np

from isotrain.config.recipe import ModelChoice
from isotrain.engine.schedule import Schedule
from isotrain.errors import InputError
from isotrain.runs.record import RunRecord
from isotrain.runs.saved import SavedStep
from isotrain.workloads.base import Preparation

# A checkpoint's weights and optimiser state have a meaning only under these.
_FIXED = {*ModelChoice.model_fields, "task", "optimizer", "seed", "exact", "pooling", "head_ids"}
_STEPS_COMPARED = 1000


def check_branch(parent: SavedStep, wanted: RunRecord, preparation: Preparation) -> list[str]:
    """Raise InputError if `wanted` can't go on from the checkpoint. Returns notices."""
    before, step = parent.record, parent.checkpoint.step
    if refused := [line for name, line in before.differences(wanted).items() if name in _FIXED]:
        lines = "".join(f"  {line}\n" for line in refused)
        raise not_a_branch(parent, f"these differ:\n{lines}Leave them out to inherit them.")
    preparation.check_branch(parent)
    notices = [f"Branching from step {step:,} of {parent.run}."]

    old, new = (Schedule(record.recipe, record.total_steps) for record in (before, wanted))
    earlier = np.unique(np.linspace(1, step, _STEPS_COMPARED).astype(int)).tolist()
    if any(old.rate(each) != new.rate(each) for each in earlier):
        notices.append(
            "The steps so far had other learning rates than this schedule gives them, so the "
            "branch is not the run that it would be if it had been planned from the start. The "
            f"rate goes from {old.rate(step):.3g} to {new.rate(step + 1):.3g}."
        )
    known = {source.content for source in before.sources} | {before.fingerprints["train_data"]}
    notices += [
        f"{source.name} gives examples that the earlier run did not have, so it is read from its "
        "start. If it is the same data, give the options that it was read and split with."
        for source in wanted.sources
        if source.content not in known
    ]
    if wanted.recipe.best_metric:
        notices.append("The best step is chosen among the branch's own evaluations.")
    return notices


def not_a_branch(parent: SavedStep, reason: str) -> InputError:
    return InputError(
        f"A branch goes on with the model and the optimiser of {parent.checkpoint.folder}, but "
        f"{reason} To start from its weights alone, give it as --model, without --branch-from."
    )
