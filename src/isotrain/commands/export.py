"""`isotrain export`: write a run, a checkpoint or an adapter as a Hugging Face model folder."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from isotrain.config.commands import ExportOptions
from isotrain.config.resolved import TextRecipe
from isotrain.credentials import lacks_credential
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.models.saving import copy_model
from isotrain.runs.checkpoints import DamagedCheckpointError
from isotrain.runs.liveness import describe_state, state_of
from isotrain.runs.publishing import publish
from isotrain.runs.record import ADAPTER, MODEL, read_record
from isotrain.runs.saved import SavedStep, chosen_step, named_step
from isotrain.runs.storage import Folder
from isotrain.system import library_logs
from isotrain.workloads.text.export import Outputs, export_checkpoint
from isotrain.workloads.text.finding import (
    ModelFinder,
    location,
    names_a_checkpoint,
    refuse_own_model,
)

_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def export(options: ExportOptions, emit: Listener) -> str:
    if folder := location(options.checkpoint):
        refuse_own_model(folder)
    destination, dtype = Folder.at(options.output), _DTYPES[options.dtype]
    if destination.names() or destination.parent.has(destination.name):
        raise InputError(f"{destination} is not empty. Give --output a new folder.")
    if folder and options.adapter_only:
        _require_lora(folder)
    with library_logs.captured(), ExitStack() as cleanup:
        find = ModelFinder(cleanup, emit, trusted=options.trust_remote_code)

        def write(saved: SavedStep) -> None:
            emit(Activity(f"Exporting step {saved.checkpoint.step}"))
            model = None if options.adapter_only else destination
            adapter = destination if options.adapter_only else destination / ADAPTER
            to = Outputs(model, adapter, dtype or torch.float32)
            export_checkpoint(saved, find.base_of(saved), to, trusted=find.trusted)

        withheld = _withheld_base(folder) if folder else None
        if withheld:
            emit(Notice(f"The run has no credential for {withheld.model}, so its model is copied."))
        if withheld or not (folder and _from_checkpoint(folder, write, options, emit)):
            if options.adapter_only:
                source = find.adapter(options.checkpoint)
            else:
                source = find(options.checkpoint, weights=True, option="The model")
            publish(destination, lambda to: copy_model(source, to, dtype))
            if withheld and withheld.lora_rank and not options.adapter_only:
                adapter = find.adapter(options.checkpoint)
                publish(destination / ADAPTER, lambda to: copy_model(adapter, to, None))
    return destination.url


def _withheld_base(run: Folder) -> TextRecipe | None:
    """The recipe of a finished run whose checkpoints need a base model behind a credential."""
    record = read_record(run)
    if not (record and record.status == "finished" and isinstance(record.recipe, TextRecipe)):
        return None
    recipe = record.recipe
    needs_it = (recipe.lora_rank or recipe.freeze) and lacks_credential(recipe.model)
    whole = (run / MODEL).names() and (not recipe.lora_rank or (run / ADAPTER).names())
    return recipe if needs_it and whole else None


def _require_lora(folder: Folder) -> None:
    run = folder.parent.parent if names_a_checkpoint(folder) else folder
    record = read_record(run)
    if record and isinstance(record.recipe, TextRecipe) and not record.recipe.lora_rank:
        raise InputError(
            f"{run} was trained without --lora-rank, so it has no adapter. Drop --adapter-only to "
            "export the whole model."
        )


def _from_checkpoint(
    folder: Folder, write: Callable[[SavedStep], None], options: ExportOptions, emit: Listener
) -> bool:
    """Call `write` on the checkpoint that `folder` stands for. False if a model must be copied."""
    record = read_record(folder)
    if record is None:
        if is_checkpoint := names_a_checkpoint(folder):
            write(named_step(folder))
        return is_checkpoint
    damaged: set[int] = set()
    while True:
        try:
            saved = chosen_step(folder, record, emit, damaged)
            emit(Notice(_describe_choice(saved)))
            write(saved)
            return True
        except DamagedCheckpointError as error:
            if record.status != "finished":
                damaged.add(saved.checkpoint.step)
                emit(Notice(f"{error} Looking for another checkpoint."))
                continue
            kept = folder / (ADAPTER if options.adapter_only else MODEL)
            if not kept.names():
                raise
            step = record.exported_step
            emit(Notice(f"Step {step} has no intact checkpoint, so {kept} is copied."))
            return False


def _describe_choice(saved: SavedStep) -> str:
    step, state, record = saved.checkpoint.step, saved.checkpoint.evaluation_state, saved.record
    which = f"the best by {record.recipe.best_metric}" if state.best_step == step else "the newest"
    ended = state_of(saved.run, record)
    unfinished = (
        "" if ended == "finished" else f" The run has not finished: it {describe_state(ended)}."
    )
    return f"Using the checkpoint of step {step}, {which}.{unfinished}"
