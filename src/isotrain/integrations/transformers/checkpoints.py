"""What isotrain adds to Trainer's checkpoints, and what it needs from them to resume."""

import json
import os
import re
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from isotrain.integrations.steps import announce

RECIPE_FILE = "isotrain_recipe.json"


def checkpoint_folder(output_dir: str | None, step: int) -> Path:
    return Path(str(output_dir), f"{PREFIX_CHECKPOINT_DIR}-{step}")


def last_complete(output_dir: str | None) -> str | None:
    """Trainer would take the last folder, even if it was killed while writing that one."""
    steps = []
    for state in Path(str(output_dir)).glob(f"*/{TRAINER_STATE_NAME}"):  # It is written last.
        if found := re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)", state.parent.name):
            steps.append(int(found[1]))
    return os.fspath(checkpoint_folder(output_dir, max(steps))) if steps else None


def write_recipe(folder: Path, recipe: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RECIPE_FILE).write_text(json.dumps(recipe))


def read_recipe(checkpoint: str) -> dict[str, Any] | None:
    """Also says so if the checkpoint lacks something that an unbroken run depends on."""
    if not Path(checkpoint, OPTIMIZER_NAME).is_file():
        announce(
            f"{checkpoint} has no {OPTIMIZER_NAME}, as with save_only_model=True. The optimiser "
            "and the schedule start afresh, so the model will differ from an unbroken run's."
        )
    if not (path := Path(checkpoint, RECIPE_FILE)).is_file():
        announce(
            f"{checkpoint} was not saved by isotrain's Trainer, so its settings can't be checked. "
            "The rows come in another order now, so this epoch may repeat some and skip others."
        )
        return None
    recipe: dict[str, Any] = json.loads(path.read_text())
    return recipe


def stops_early(trainer: Trainer) -> bool:
    return any(isinstance(one, EarlyStoppingCallback) for one in trainer.callback_handler.callbacks)


def restore_patience(trainer: Trainer) -> bool:
    """Restore EarlyStoppingCallback's count, and return whether it had stopped the run.

    By default Trainer counts from 0 again, so that a resumed run would stop later.
    """
    stopped = False
    for callback in trainer.callback_handler.callbacks:
        saved: Any = trainer.state.stateful_callbacks
        state = saved.get(type(callback).__name__)
        if isinstance(callback, EarlyStoppingCallback) and isinstance(state, dict):
            count = state.get("attributes", {}).get("early_stopping_patience_counter", 0)
            callback.early_stopping_patience_counter = count
            stopped |= count >= max(callback.early_stopping_patience, 1)
    if stopped:
        announce(
            "EarlyStoppingCallback stopped the run at this checkpoint, so it takes no more steps. "
            "To train on, raise early_stopping_patience or remove the callback."
        )
    return stopped
