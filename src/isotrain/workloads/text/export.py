"""From a checkpoint to a plain Hugging Face folder. Every strategy's model is written this way."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from isotrain.config.recipe import Encoding
from isotrain.config.resolved import TextRecipe
from isotrain.engine import resuming
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.errors import InputError
from isotrain.models.building import save_pretrained
from isotrain.models.heads import HeadChange
from isotrain.models.source import Source, fetch
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.publishing import publish
from isotrain.runs.record import ADAPTER, BLUEPRINT, RunRecord
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers.machine import torch_threads
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_of_model
from isotrain.workloads.text.workload import adapt, load

_GENERATION_CONFIG = "generation_config.json"


def save_blueprint(task: Task, base: Source, run: Folder) -> None:
    """Save the config and tokenizer in the run folder, so that any checkpoint can be exported."""

    def write(folder: Path) -> None:
        task.save(folder)
        if (base.folder / _GENERATION_CONFIG).is_file():
            shutil.copyfile(base.folder / _GENERATION_CONFIG, folder / _GENERATION_CONFIG)

    publish(run / BLUEPRINT, write)


def export_checkpoint(
    run: Folder, record: RunRecord, checkpoint: Checkpoint, to: Folder, *, with_adapter: bool
) -> None:
    """Export from the run folder alone, without the options that the run was started with."""
    recipe, weights = record.recipe, None
    assert isinstance(recipe, TextRecipe)
    if (recipe.lora_rank or recipe.freeze) and not recipe.from_scratch:
        option = "The checkpoint holds only what was trained, and its base model"
        base = fetch(recipe.model, recipe.revision, weights=True, option=option)
        if base.fingerprint(weights=True) != record.fingerprints["model"]:
            raise InputError(f"{option} {base.name} has changed. Restore the original.")
        weights = base.folder
    with scratch_folder() as scratch:
        blueprint = Source(str(run / BLUEPRINT), (run / BLUEPRINT).download(scratch), None)
        task = task_of_model(blueprint, Encoding(overlong=recipe.overlong))
        task.head_change = HeadChange(recipe.head_ids)
        adapter = to / ADAPTER if with_adapter else None
        write_model(task, weights, recipe, checkpoint, to, adapter, blueprint.folder)


def write_model(
    task: Task,
    weights: Path | None,
    recipe: TextRecipe,
    checkpoint: Checkpoint,
    to: Folder,
    adapter_to: Folder | None,
    blueprint: Path | None = None,
) -> None:
    with generators_restored(), scratch_folder() as scratch, torch.no_grad():
        seed_everything(recipe.seed, "weights")
        model: Any = adapt(load(task.architecture, weights), recipe)
        _load_weights(model, checkpoint, recipe.precision, scratch)
        if recipe.lora_rank:
            settings = model.peft_config["default"]
            settings.base_model_name_or_path, settings.revision = recipe.model, recipe.revision
            with writing(scratch):
                model.save_pretrained(scratch / ADAPTER, save_embedding_layers=False)
                task.save(scratch / ADAPTER)
            (scratch / ADAPTER / "README.md").unlink(missing_ok=True)  # peft's empty template.
            # Merging multiplies matrices, and the rounding of that depends on the thread count.
            with torch_threads(1 if recipe.exact else torch.get_num_threads()):
                model = model.merge_and_unload()
        inherits = model.can_generate() and not recipe.from_scratch
        if inherits and blueprint and (blueprint / _GENERATION_CONFIG).is_file():
            model.generation_config = model.generation_config.from_pretrained(blueprint)
        task.adjust_for_export(model)

        def write(folder: Path) -> None:
            task.save(folder)
            save_pretrained(model, folder)

        publish(to, write)
        if recipe.lora_rank and adapter_to is not None:
            publish(adapter_to, lambda f: shutil.copytree(scratch / ADAPTER, f, dirs_exist_ok=True))


def _load_weights(model: nn.Module, checkpoint: Checkpoint, precision: str, scratch: Path) -> None:
    """Load the checkpoint's values into the model, and convert all of its weights to fp32."""
    saved = resuming.open_state(checkpoint, model)
    size = sum(parameter.numel() for parameter in model.parameters()) * 4
    spill_to = scratch if size > psutil.virtual_memory().available / 2 else None
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            values = saved.read(name, WEIGHT, 0, parameter.numel()).view(parameter.shape)
        else:
            # Round frozen weights as training did, so that the export is the same model.
            values = parameter.to(torch.bfloat16) if precision == "bf16" else parameter
        parameter.data = _allocate(parameter.shape, spill_to).copy_(values)
    resuming.restore_buffers(model, saved)


def _allocate(shape: torch.Size, spill_to: Path | None) -> Tensor:
    """Allocate in RAM, or in a file under `spill_to` for a model that is too large for RAM."""
    if spill_to is None or not math.prod(shape):
        return torch.empty(shape, dtype=torch.float32)
    with tempfile.TemporaryFile(dir=spill_to) as file:
        values = np.memmap(file, np.float32, "w+", shape=math.prod(shape))
        return torch.from_numpy(values).view(shape)
