"""Start a run from another run's checkpoint, or resume a run that started so."""

from collections.abc import Mapping
from typing import Any

from isotrain.commands.run_keeper import has_progress
from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.resolved import CustomRecipe
from isotrain.errors import InputError
from isotrain.events import Listener
from isotrain.runs.branching import as_branch, inherited, open_parent, starts_at
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.saved import SavedStep
from isotrain.runs.storage import Folder


def inherited_options(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a branch takes from its parent, or from its own record when it resumes."""
    output = Folder.at(given["output_dir"]) if given.get("output_dir") else None
    own = read_record(output) if output else None
    resumes = bool(output and own and own.origin and has_progress(output, own))
    record = own if own and resumes else open_parent(given["branch_from"], lambda _: None).record
    if isinstance(record.recipe, CustomRecipe) != issubclass(kind, CustomOptions):
        raise InputError(
            "A branch trains the same model as the run that it starts from, and that run trained "
            + (
                "a model from your own code. Call isotrain.train with that model, loss and data."
                if isinstance(record.recipe, CustomRecipe)
                else "a Hugging Face model. Leave out model and loss."
            )
        )
    return inherited(record, given, resumes=resumes)


def find_start(
    options: TrainOptions | CustomOptions, previous: RunRecord | None, emit: Listener
) -> tuple[RunRecord | None, SavedStep | None]:
    """Return the record that the run goes on from, and its parent if it is a new branch."""
    if options.branch_from is None:
        return previous, None
    if previous and previous.origin and starts_at(previous.origin, options.branch_from):
        return previous, None
    parent = open_parent(options.branch_from, emit)
    if previous and previous.origin and previous.origin.identity == parent.checkpoint.identity:
        return previous, None
    output = Folder.at(options.output_dir) if options.output_dir else None
    if previous or f"{output}/".startswith(f"{parent.run}/"):
        raise InputError(
            f"{output} {'holds a run already' if previous else 'is inside a run'}, and a branch "
            "is a new run. Give it a new --output-dir."
        )
    return as_branch(parent, options.model_fields_set), parent
