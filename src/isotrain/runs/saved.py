"""Find the checkpoint that a command was given, or that stands for a run.

Only its manifest is checked here. Damage to its tensors shows when they are read.
"""

from dataclasses import dataclass

from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError
from isotrain.runs.liveness import advice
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
    return SavedStep(run, record, checkpoints.open(by_folder[location]))


def chosen_step(
    run: Folder, record: RunRecord, emit: Listener, damaged: set[int] | None = None
) -> SavedStep:
    """The step that RUN/model holds, or that it would hold if the run ended now.

    An unfinished run's `damaged` steps are passed over, and any that are found are added to them.
    """
    checkpoints, damaged = record.checkpoints(run), set() if damaged is None else damaged
    if record.status == "finished" and record.exported_step:
        return SavedStep(run, record, checkpoints.open(record.exported_step))

    def intact(step: int | None, consequence: str) -> Checkpoint | None:
        if step is None or step in damaged:
            return None
        try:
            return checkpoints.open(step)
        except DamagedCheckpointError as error:
            damaged.add(step)
            emit(Notice(f"{error} {consequence}"))
            return None

    for step in reversed(checkpoints.steps()):
        if newest := intact(step, "Looking for an earlier checkpoint."):
            best = intact(newest.evaluation_state.best_step, "That step was the best.")
            return SavedStep(run, record, best or newest)
    raise InputError(f"{run} has no intact checkpoint. {advice(run, record)}.")
