"""`isotrain export`: find a checkpoint and write it as a Hugging Face model folder."""

from isotrain.config.commands import ExportOptions
from isotrain.config.resolved import CustomRecipe
from isotrain.engine import resuming
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.record import MODEL, WEIGHTS, RunRecord, read_record
from isotrain.runs.storage import Folder
from isotrain.system import library_logs
from isotrain.workloads.text.export import export_checkpoint


def export(options: ExportOptions, emit: Listener) -> str:
    refuse_own_model(Folder.at(options.checkpoint))
    destination = Folder.at(options.output)
    if destination.names() or destination.parent.has(destination.name):
        raise InputError(f"{destination} is not empty. Give --output a new folder.")
    run, record, checkpoint = find_checkpoint(Folder.at(options.checkpoint), emit)
    with library_logs.captured():
        emit(Activity(f"Exporting step {checkpoint.step}"))
        export_checkpoint(run, record, checkpoint, destination, with_adapter=True)
    return str(destination)


def find_checkpoint(location: Folder, emit: Listener) -> tuple[Folder, RunRecord, Checkpoint]:
    """Find and verify a checkpoint. If `location` is a run, take its newest intact one."""
    if record := read_record(location):
        checkpoint = resuming.latest_valid(record.checkpoints(location), emit, alone=True)
        if checkpoint is None:
            raise InputError(f"{location} has no intact checkpoint. Let it train for longer.")
        emit(Notice(f"Using the checkpoint of step {checkpoint.step}."))
        return location, record, checkpoint
    run = location.parent.parent
    record = read_record(run)
    if record is None:
        raise InputError(f"{location} is neither a run nor a checkpoint inside a run's folder.")
    checkpoints = record.checkpoints(run)
    by_folder = {checkpoints.folder_of(step): step for step in checkpoints.steps()}
    if location not in by_folder:
        names = ", ".join(folder.name for folder in by_folder) or "none"
        raise InputError(f"There is no checkpoint {location}. The run has: {names}.")
    checkpoint = checkpoints.open(by_folder[location])
    checkpoint.verify()
    return run, record, checkpoint


def refuse_own_model(location: Folder) -> None:
    """Refuse a run of a user's own model, or a folder in one. It lacks the code to build it."""
    run, record = location, read_record(location)
    inside = location.name == MODEL or location.parent.name == "checkpoints"
    if record is None and inside and not location.has("config.json"):
        run = location.parent if location.name == MODEL else location.parent.parent
        record = read_record(run)
    if record is not None and isinstance(record.recipe, CustomRecipe):
        wait = "" if record.status == "finished" else "Finish its training. "
        raise InputError(
            f"{run} trained a model from your own code, and holds only its weights, so evaluate, "
            f"predict and export can't use it. {wait}Build the model in Python and call "
            f"model.load_state_dict(safetensors.torch.load_file({str(run / MODEL / WEIGHTS)!r}))."
        )
