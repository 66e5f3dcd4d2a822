"""From a checkpoint to a plain Hugging Face folder. Every strategy's model is written this way."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from isotrain.config.recipe import Encoding
from isotrain.config.resolved import TextRecipe
from isotrain.engine import resuming
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.models.building import allocate, save_pretrained, spill_folder
from isotrain.models.heads import HeadChange
from isotrain.models.source import Source
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.publishing import publish
from isotrain.runs.record import ADAPTER, BLUEPRINT
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers.machine import torch_threads
from isotrain.workloads.text.saved import SavedStep
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_of_model
from isotrain.workloads.text.workload import adapt, load

_GENERATION_CONFIG = "generation_config.json"
_COMPANIONS = (
    _GENERATION_CONFIG,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def copy_companions(source: Path, destination: Path) -> None:
    """Copy the files that training doesn't change, and that `generate` and `AutoProcessor` read."""
    for name in _COMPANIONS:
        if (source / name).is_file():
            shutil.copyfile(source / name, destination / name)


def save_blueprint(task: Task, base: Source, run: Folder) -> None:
    """Save the config and tokenizer in the run folder, so that any checkpoint can be exported."""

    def write(folder: Path) -> None:
        task.save(folder)
        copy_companions(base.folder, folder)

    publish(run / BLUEPRINT, write)


def export_checkpoint(
    saved: SavedStep, weights: Path | None, to: Folder, *, with_adapter: bool
) -> None:
    """Export from the run folder and its base `weights`, without the run's options."""
    run, recipe = saved.run, saved.record.recipe
    assert isinstance(recipe, TextRecipe)
    with scratch_folder() as scratch:
        blueprint = Source(str(run / BLUEPRINT), (run / BLUEPRINT).download(scratch), None)
        task = task_of_model(blueprint, Encoding(overlong=recipe.overlong))
        task.head_change = HeadChange(recipe.head_ids)
        adapter = to / ADAPTER if with_adapter else None
        write_model(task, weights, saved, to, adapter, blueprint.folder)


def write_model(
    task: Task,
    weights: Path | None,
    saved: SavedStep,
    to: Folder,
    adapter_to: Folder | None,
    companions: Path,
) -> None:
    """`companions` is the base model's folder or the blueprint. See `copy_companions`."""
    recipe, plan = saved.record.recipe, saved.record.weight_plan
    assert isinstance(recipe, TextRecipe)
    with generators_restored(), scratch_folder() as scratch, torch.no_grad():
        seed_everything(recipe.seed, "weights")
        model: Any = adapt(load(task.architecture, weights, plan, recipe.seed), recipe, plan)
        _load_weights(model, saved.checkpoint, recipe.precision, scratch)
        if recipe.lora_rank:
            from isotrain.models.lora import merge_adapters, save_adapter

            settings = model.peft_config["default"]
            settings.base_model_name_or_path, settings.revision = recipe.model, recipe.revision
            with writing(scratch):
                save_adapter(model, plan, scratch / ADAPTER)
            # Merging multiplies matrices, and the rounding of that depends on the thread count.
            with torch_threads(1 if recipe.exact else torch.get_num_threads()):
                model = merge_adapters(model)
        inherits = model.can_generate() and not recipe.from_scratch
        if inherits and (companions / _GENERATION_CONFIG).is_file():
            model.generation_config = model.generation_config.from_pretrained(companions)
        task.adjust_for_export(model)

        def write_settings(folder: Path) -> None:
            task.save(folder)
            copy_companions(companions, folder)
            (folder / _GENERATION_CONFIG).unlink(missing_ok=True)  # The model has its own version.

        def write(folder: Path) -> None:
            write_settings(folder)
            save_pretrained(model, folder)

        def write_adapter(folder: Path) -> None:
            shutil.copytree(scratch / ADAPTER, folder, dirs_exist_ok=True)
            write_settings(folder)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)

        publish(to, write)
        if recipe.lora_rank and adapter_to is not None:
            publish(adapter_to, write_adapter)


def _load_weights(model: nn.Module, checkpoint: Checkpoint, precision: str, scratch: Path) -> None:
    """Load the checkpoint's values into the model, and convert all of its weights to fp32."""
    saved, spill_to = resuming.open_state(checkpoint, model), spill_folder(model, scratch)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            values = saved.read(name, WEIGHT, 0, parameter.numel()).view(parameter.shape)
        else:
            # Round frozen weights as training did, so that the export is the same model.
            values = parameter.to(torch.bfloat16) if precision == "bf16" else parameter
        parameter.data = allocate(parameter.shape, spill_to).copy_(values)
    resuming.restore_buffers(model, saved)
