"""Find and verify the checkpoint that a command was given, or that stands for a run."""

from dataclasses import dataclass

from isotrain.engine import resuming
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.storage import Folder


@dataclass(frozen=True)
class SavedStep:
    run: Folder
    record: RunRecord
    checkpoint: Checkpoint


def named_step(location: Folder) -> SavedStep:
    run = location.parent.parent
    record = read_record(run)
    if record is None:
        raise InputError(f"{location} is neither a run nor a checkpoint inside a run's folder.")
    checkpoints = record.checkpoints(run)
    by_folder = {checkpoints.folder_of(step): step for step in checkpoints.steps()}
    if location not in by_folder:
        names = ", ".join(folder.name for folder in by_folder) or "none"
        raise InputError(
            f"There is no checkpoint {location}. The run has: {names}. A run keeps only its "
            "newest checkpoints and its best one."
        )
    return _verified(run, record, by_folder[location])


def chosen_step(run: Folder, record: RunRecord, emit: Listener) -> SavedStep:
    """The step that RUN/model holds, or that it would hold if the run ended now."""
    if record.status == "finished" and record.exported_step:
        return _verified(run, record, record.exported_step)
    newest = resuming.latest_valid(record.checkpoints(run), emit, alone=True)
    if newest is None:
        raise InputError(f"{run} has no intact checkpoint. Let it train for longer.")
    if (best := newest.evaluation_state.best_step) not in (None, newest.step):
        try:
            return _verified(run, record, best)
        except DamagedCheckpointError as error:
            emit(Notice(f"{error} That step was the best."))
    return SavedStep(run, record, newest)


def _verified(run: Folder, record: RunRecord, step: int) -> SavedStep:
    checkpoint = record.checkpoints(run).open(step)
    checkpoint.verify()
    return SavedStep(run, record, checkpoint)
