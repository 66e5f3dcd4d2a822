"""Explain why a run from a version of isotrain that read data differently can't be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager

from isotrain.config.options import flag
from isotrain.config.recipe import Columns
from isotrain.config.resolved import TextRecipe
from isotrain.errors import InputError
from isotrain.runs.record import MODEL, READING_VERSION, RunRecord
from isotrain.runs.resume import RESUMABLE_CHANGES, changed_settings
from isotrain.runs.storage import Folder

_DATA = {"train_data": "training", "eval_data": "evaluation"}


def refuse_other_examples(folder: Folder, previous: RunRecord, wanted: RunRecord) -> None:
    """Raise if an older run's data gives other examples now, under the same options."""
    changes = previous.differences(wanted)
    if not _is_older(previous) or not changes.keys() & _DATA.keys():
        return
    # A user who changed an option needs no word about versions.
    chosen = changes.keys() - _DATA.keys() - RESUMABLE_CHANGES - set(wanted.defaulted)
    old, new = previous.recipe.model_dump(), wanted.recipe.model_dump()
    if chosen - {"model"} or (old["eval_data"] is None) != (new["eval_data"] is None):
        return
    lines = [f"The {_DATA[name]} examples differ." for name in _DATA if name in changes]
    named = {name: new[name] for name in (*_DATA, *Columns.model_fields)}
    lines += changed_settings(old, named, flag).values()
    lines += [line for name, line in changes.items() if name not in _DATA]
    if previous.total_steps != wanted.total_steps:
        lines.append(f"The run has {previous.total_steps:,} steps, and not {wanted.total_steps:,}.")
    listed = "".join(f"  {line}\n" for line in lines)
    raise InputError(
        f"{folder} holds a run from an earlier version of isotrain. Either this version reads its "
        f"data differently, or the data has changed:\n{listed}{_what_works(folder, previous)}"
    )


@contextmanager
def refusals_explained(folder: Folder, previous: RunRecord | None) -> Iterator[None]:
    """If the input of an older run is refused in this block, add what can be done with the run."""
    try:
        yield
    except InputError as error:
        if previous is None or not _is_older(previous):
            raise
        raise InputError(
            f"{error}\n{folder} holds a run from an earlier version of isotrain. If its command "
            "and files are unchanged, this version reads its data differently. "
            f"{_what_works(folder, previous)}"
        ) from None


def _is_older(record: RunRecord) -> bool:
    return record.reading_version < READING_VERSION and isinstance(record.recipe, TextRecipe)


def _what_works(folder: Folder, record: RunRecord) -> str:
    if (folder / MODEL).names() and record.status == "finished":
        start = folder / MODEL
        state = f"The run is finished and was left as it is. Its model is {start}."
    else:
        checkpoints = record.checkpoints(folder)
        start = checkpoints.folder_of(max(checkpoints.complete_steps(), default=0))
        state = (
            "The run was left as it is, and can only be resumed on the examples that it started "
            f"with. To get its model, run `isotrain export {folder} --output FOLDER`."
        )
    scratch = ", and drop --from-scratch" if getattr(record.recipe, "from_scratch", False) else ""
    return (
        f"{state} To train it further, give --model {start} and a new --output-dir{scratch}. To "
        "start again, give only a new --output-dir."
    )
