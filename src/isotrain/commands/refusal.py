"""Refuse runs of a user's own model, which hold the weights but not the code to build it."""

from isotrain.config.resolved import CustomRecipe
from isotrain.errors import InputError
from isotrain.runs.record import MODEL, WEIGHTS, read_record
from isotrain.runs.storage import Folder


def refuse_own_model(location: Folder) -> None:
    """`location` may be a run, its model's folder or one of its checkpoints."""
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
