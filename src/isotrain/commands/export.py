"""`isotrain export`: write a run, a checkpoint or an adapter as a Hugging Face model folder."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from isotrain.config.commands import ExportOptions
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.checkpoints import DamagedCheckpointError
from isotrain.runs.publishing import publish
from isotrain.runs.record import MODEL, read_record
from isotrain.runs.storage import Folder
from isotrain.system import library_logs
from isotrain.workloads.text.export import export_checkpoint
from isotrain.workloads.text.finding import (
    ModelFinder,
    location,
    names_a_checkpoint,
    refuse_own_model,
)
from isotrain.workloads.text.saved import SavedStep, chosen_step, named_step


def export(options: ExportOptions, emit: Listener) -> str:
    if folder := location(options.checkpoint):
        refuse_own_model(folder)
    destination = Folder.at(options.output)
    if destination.names() or destination.parent.has(destination.name):
        raise InputError(f"{destination} is not empty. Give --output a new folder.")
    with library_logs.captured(), ExitStack() as cleanup:
        find = ModelFinder(cleanup, emit)
        if saved := folder and _checkpoint_at(folder, emit):
            emit(Activity(f"Exporting step {saved.checkpoint.step}"))
            export_checkpoint(saved, find.base_of(saved), destination, with_adapter=True)
        else:
            source = find(options.checkpoint, weights=True, option="The model")
            publish(destination, lambda to: _copy_files(source.folder, to))
    return str(destination)


def _checkpoint_at(folder: Folder, emit: Listener) -> SavedStep | None:
    record = read_record(folder)
    if record is None:
        return named_step(folder) if names_a_checkpoint(folder) else None
    try:
        saved = chosen_step(folder, record, emit)
    except DamagedCheckpointError:
        if not (folder / MODEL).names():
            raise
        step = record.exported_step
        emit(Notice(f"Step {step} has no intact checkpoint, so {folder / MODEL} is copied."))
        return None
    step, state = saved.checkpoint.step, saved.checkpoint.evaluation_state
    which = f"the best by {record.recipe.best_metric}" if state.best_step == step else "the newest"
    unfinished = "" if record.status == "finished" else " The run has not finished."
    emit(Notice(f"Using the checkpoint of step {step}, {which}.{unfinished}"))
    return saved


def _copy_files(source: Path, destination: Path) -> None:
    for file in filter(Path.is_file, source.iterdir()):
        shutil.copyfile(file, destination / file.name)
