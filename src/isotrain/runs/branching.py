"""--branch-from: find the checkpoint that a run starts from, and the options that it inherits."""

from collections.abc import Collection, Mapping
from typing import Any

from isotrain.config.options import flag
from isotrain.config.recipe import CustomSettings, Recipe
from isotrain.config.resolved import CustomRecipe
from isotrain.credentials import openable, withhold
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError
from isotrain.runs.liveness import advice
from isotrain.runs.metrics import METRICS, read_metrics, with_tokens_seen
from isotrain.runs.record import Origin, RunRecord, read_record
from isotrain.runs.saved import SavedStep, named_step
from isotrain.runs.storage import Folder

_LENGTH = {"epochs", "max_steps", "max_tokens"}
_WARM_UP = {"warmup_steps", "warmup_ratio"}
_TRAINING_DATA = {"train_data", "mix"}
_ALTERNATIVES = (_LENGTH, _WARM_UP, _TRAINING_DATA, {"eval_data", "eval_fraction", "eval_split"})
"""A branch that is given one option of a group inherits none of that group."""


def open_parent(location: str, emit: Listener) -> SavedStep:
    """A checkpoint, or the newest one of a run."""
    folder = Folder.at(location)
    if folder.parent.name == "checkpoints":
        return named_step(folder)
    if (record := read_record(folder)) is None:
        raise InputError(
            f"--branch-from {folder} is neither a run nor a checkpoint, such as "
            "RUN/checkpoints/step-100. To start from a model's weights alone, give it as --model."
        )
    checkpoints = record.checkpoints(folder)
    for step in reversed(checkpoints.complete_steps()):
        try:
            return SavedStep(folder, record, checkpoints.open(step))
        except DamagedCheckpointError as error:
            emit(Notice(f"{error} Looking for an earlier checkpoint."))
    raise InputError(f"{folder} has no intact checkpoint to branch from. {advice(folder, record)}.")


def as_branch(parent: SavedStep, given: Collection[str]) -> RunRecord:
    """The parent's record, in the role that a resumed run's own record has."""
    record, step = parent.record, parent.checkpoint.step
    lines = with_tokens_seen(read_metrics(parent.run))
    line = next((line for line in lines if line["step"] == step and "tokens" in line), None)
    if line is None:
        raise InputError(f"{parent.run / METRICS} has no line for step {step:,}. Restore the file.")
    origin = Origin(
        checkpoint=withhold(parent.checkpoint.folder.url),
        identity=parent.checkpoint.identity,
        step=step,
        tokens=line["tokens_seen"],
    )
    chosen_anew = _replaced_by(given) | {"decay_steps"}
    defaulted = [name for name in record.defaulted if name not in chosen_anew]
    return record.model_copy(update={"origin": origin, "defaulted": defaulted})


def starts_at(origin: Origin, location: str) -> bool:
    """Whether `location` names the origin or its run, neither of which need still exist."""
    folder = Folder(origin.checkpoint)
    return str(Folder.at(location)) in (str(folder), str(folder.parent.parent))


def origin_folder(origin: Origin, location: str | None) -> Folder:
    """`location` is --branch-from, which may hold a credential, or name a new place."""
    if location is None:
        return Folder.at(openable(origin.checkpoint))
    folder = Folder.at(location)
    in_run = folder.parent.name == "checkpoints"
    return folder if in_run else folder / "checkpoints" / f"step-{origin.step}"


def open_origin(origin: Origin, folder: Folder) -> Checkpoint:
    checkpoint = Checkpoint.open(folder) if folder.names() else None
    if checkpoint is None or checkpoint.identity != origin.identity:
        raise InputError(
            f"The branch has no earlier checkpoint of its own, and {folder}, which it starts from, "
            f"{'has changed' if checkpoint else 'is gone'}. A run removes its older checkpoints: "
            "raise its --keep-checkpoints, or branch from a newer one."
        )
    return checkpoint


def inherited(record: RunRecord, given: Mapping[str, Any], *, resumes: bool) -> dict[str, Any]:
    """The `chosen_options` that a branch takes over."""
    values = chosen_options(record, given, resumes=resumes)
    for name, lost in from_python(values).items():
        raise InputError(
            f"The {flag(name)} of the run to branch from was {lost}, which a run doesn't "
            "store. Give it again."
        )
    return values


def from_python(options: Mapping[str, Any]) -> dict[str, str]:
    """What each data option was, if it was an object and so has no location."""
    return {
        name: place
        for name in ("train_data", "eval_data")
        if (given := options.get(name))
        for place in (given.values() if isinstance(given, dict) else [given])
        if isinstance(place, str) and place.endswith(" from Python")
    }


def chosen_options(record: RunRecord, given: Mapping[str, Any], *, resumes: bool) -> dict[str, Any]:
    """The options of the run in `record` that a user chose, and that `given` doesn't replace.

    What isotrain chose is left out. It is carried over in the same way as for a resume.
    """
    recipe = record.recipe
    group = CustomSettings if isinstance(recipe, CustomRecipe) else Recipe
    stored = recipe.model_fields_set & recipe.model_dump().keys()  # Some defaults are left out.
    chosen = (group.model_fields.keys() & stored) - set(record.defaulted)
    chosen |= {"eval_steps"}
    if not resumes:  # The warm-up is over or under way, so a new length doesn't move it.
        chosen = chosen - _WARM_UP | {"warmup_steps"}
    if group is Recipe and given.keys() & _TRAINING_DATA:
        chosen.add("task")
    if group is CustomSettings and recipe.optimizer not in ("adamw", "sgd"):
        chosen.discard("optimizer")
    if (schedule := given.get("lr_scheduler", recipe.lr_scheduler)) != "wsd":
        chosen -= {"decay_steps", "min_learning_rate" if schedule == "constant" else ""}
    chosen -= {*given, *_replaced_by(given), "branch_from"}
    values = {name: value for name in chosen if (value := getattr(recipe, name)) is not None}
    if values.get("best_metric", "").startswith("eval_"):  # A source's name, and not the prefix.
        values["best_metric"] = f"eval_{recipe.best_metric}"
    return record.reading | values


def _replaced_by(given: Collection[str]) -> set[str]:
    replaced = {name for group in _ALTERNATIVES if group & set(given) for name in group}
    only_split = {"eval_data", "eval_fraction"}.isdisjoint(given)  # It is a split of --eval-data.
    return replaced - {"eval_data"} if only_split else replaced
