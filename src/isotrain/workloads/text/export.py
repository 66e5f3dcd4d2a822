"""From a checkpoint to a plain Hugging Face folder. Every strategy's model is written this way.

Weights are read, merged and written one at a time, so the whole model is never in memory.
"""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.config.recipe import Encoding
from isotrain.config.resolved import TextRecipe
from isotrain.engine import resuming
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.models.auto_maps import CONFIG, IMAGE_PROCESSOR, TOKENIZER
from isotrain.models.building import Loaded
from isotrain.models.deferred import values_of
from isotrain.models.heads import HeadChange
from isotrain.models.remote_code import save_code
from isotrain.models.saving import Values, copy_model, save_model
from isotrain.models.source import Source, with_code
from isotrain.runs.calibration import read_calibration
from isotrain.runs.card import Contents, write_card
from isotrain.runs.publishing import publish
from isotrain.runs.record import ADAPTER, BLUEPRINT
from isotrain.runs.saved import SavedStep
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers.machine import torch_threads
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_of_model
from isotrain.workloads.text.workload import adapt, frozen_dtype, load

_GENERATION_CONFIG = "generation_config.json"
_COMPANIONS = (
    _GENERATION_CONFIG,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def copy_companions(source: Source, destination: Path) -> None:
    """Copy the files that training doesn't change, and that `generate` and `AutoProcessor` read."""
    for name in _COMPANIONS:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, destination / name)
            if name in source.code:
                source.code[name].save(destination)


def _save_settings(task: Task, companions: Source, folder: Path) -> None:
    """Write all of a model's folder but its weights."""
    task.save(folder)
    copy_companions(companions, folder)
    save_code(task.config, folder / CONFIG)
    save_code(task.tokenizer, folder / (TOKENIZER if task.reads_text else IMAGE_PROCESSOR))


def save_blueprint(task: Task, base: Source, run: Folder) -> None:
    """Save the config and tokenizer in the run folder, so that any checkpoint can be exported."""
    publish(run / BLUEPRINT, partial(_save_settings, task, base))


def open_blueprint(run: Folder, scratch: Path, *, trusted: bool) -> Source:
    blueprint = Source(str(run / BLUEPRINT), (run / BLUEPRINT).download(scratch), None)
    return with_code(blueprint) if trusted else blueprint


@dataclass(frozen=True)
class Outputs:
    """Where to write the merged model and the adapter. None leaves one out."""

    model: Folder | None
    adapter: Folder | None = None
    """It is written only if the run has LoRA."""
    dtype: torch.dtype = torch.float32
    """The type of the model's weights or, if only the adapter is written, of the adapter's."""


def export_checkpoint(
    saved: SavedStep, weights: Path | None, to: Outputs, *, trusted: bool
) -> None:
    """Export from the run folder and its base `weights`, without the run's options."""
    run, recipe = saved.run, saved.record.recipe
    assert isinstance(recipe, TextRecipe)
    with scratch_folder() as scratch:
        blueprint = open_blueprint(run, scratch, trusted=trusted)
        task = task_of_model(blueprint, Encoding(overlong=recipe.overlong))
        task.head_change = HeadChange(recipe.head_ids)
        write_model(task, weights, saved, to, blueprint)


def write_model(
    task: Task, weights: Path | None, saved: SavedStep, to: Outputs, companions: Source
) -> None:
    """`companions` is the base model or the blueprint. See `copy_companions`."""
    recipe = saved.record.recipe
    assert isinstance(recipe, TextRecipe)
    fitted = read_calibration(saved.run, saved.record.fingerprint, saved.checkpoint.step)
    task.settings.details = task.settings.details | fitted
    with generators_restored(), scratch_folder() as scratch, torch.no_grad():
        with writing(scratch):
            model, values = _open_model(task, weights, saved)
            if recipe.lora_rank:
                model, values = _split_off_adapter(model, values, saved, scratch / ADAPTER)
        inherits = model.can_generate() and not recipe.from_scratch
        if inherits and (companions.folder / _GENERATION_CONFIG).is_file():
            model.generation_config = model.generation_config.from_pretrained(companions.folder)
        task.adjust_for_export(model)
        dtype = str(to.dtype).removeprefix("torch.")
        contents = Contents(task.auto_class, task.config.id2label or {}, dtype=dtype)

        def write_settings(folder: Path) -> None:
            _save_settings(task, companions, folder)
            (folder / _GENERATION_CONFIG).unlink(missing_ok=True)  # The model has its own version.

        def write(folder: Path) -> None:
            write_settings(folder)
            write_card(folder, saved, contents)
            # Merging multiplies matrices, and the rounding of that depends on the thread count.
            with torch_threads(1 if recipe.exact else torch.get_num_threads()):
                save_model(model, values, folder, to.dtype)

        def write_adapter(folder: Path) -> None:
            converts = to.model is None and to.dtype != torch.float32
            adapter = Source(str(to.adapter), scratch / ADAPTER, None)
            copy_model(adapter, folder, to.dtype if converts else None)
            write_settings(folder)
            stored = dtype if converts else "float32"
            write_card(folder, saved, replace(contents, adapter=True, dtype=stored))
            if model.can_generate():
                model.generation_config.save_pretrained(folder)

        if to.model is not None:
            publish(to.model, write)
        if recipe.lora_rank and to.adapter is not None:
            publish(to.adapter, write_adapter)


def _open_model(task: Task, weights: Path | None, saved: SavedStep) -> tuple[Any, Values]:
    """The model as training built it, and a function that reads its weights at the saved step."""
    recipe, plan = saved.record.recipe, saved.record.weight_plan
    assert isinstance(recipe, TextRecipe)
    model = adapt(Loaded(task.architecture.skeleton()), recipe, plan) if weights is None else None
    if model is None or not all(parameter.requires_grad for parameter in model.parameters()):
        seed_everything(recipe.seed, "weights")
        model = adapt(load(task.architecture, weights, plan, recipe.seed), recipe, plan)
    state = resuming.open_weights(saved.checkpoint, model)
    trained: dict[Tensor, str] = {p: n for n, p in model.named_parameters() if p.requires_grad}

    def values(parameter: Tensor) -> Tensor:
        if name := trained.get(parameter):
            return state.read(name, WEIGHT, 0, parameter.numel()).view(parameter.shape)
        # Round frozen weights as training did, so that the export is the same model.
        rounds = recipe.precision == "bf16" and parameter.is_floating_point()
        return values_of(parameter).to(torch.bfloat16) if rounds else values_of(parameter)

    return model, values


def _split_off_adapter(
    model: Any, values: Values, saved: SavedStep, folder: Path
) -> tuple[Any, Values]:
    """Save the adapter in `folder`. Return the plain model, and its values with the adapter."""
    from isotrain.models import lora, quantization

    recipe, settings = saved.record.recipe, model.peft_config["default"]
    assert isinstance(recipe, TextRecipe)
    settings.base_model_name_or_path, settings.revision = recipe.model, recipe.revision
    lora.save_adapter(model, values, saved.record.weight_plan, folder)
    if recipe.quantize:
        quantization.save_settings(model, frozen_dtype(recipe), folder)
        values = quantization.with_rounded_layers(model, values, frozen_dtype(recipe))
    return lora.merge_adapters(model, values)
