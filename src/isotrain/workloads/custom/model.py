"""Build and check a user's model on the driver, and export it as a state dict."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from isotrain.engine.saving import persistent_buffers
from isotrain.engine.seeds import seed_everything
from isotrain.errors import InputError
from isotrain.runs.card import write_card
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.publishing import publish
from isotrain.runs.record import MODEL, WEIGHTS, RunRecord
from isotrain.runs.saved import SavedStep
from isotrain.runs.slices import SliceReader
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.strategies.optimizer import trainable_parameters
from isotrain.system.failures import error_context
from isotrain.workloads.custom.fingerprints import content_hash, without_addresses
from isotrain.workloads.custom.optimizer import OptimizerTemplate, make_template


@dataclass(frozen=True)
class ModelSummary:
    """What the driver keeps of the model. It holds none of the trainable weights."""

    fingerprint: str
    tensor_names: dict[str, str]
    """Maps each key of the state dict to its tensor's name. Tied weights map to the same name."""
    untrained: dict[str, Tensor]
    """The frozen weights, and the initial values of the buffers."""
    template: OptimizerTemplate | None
    reused: bool
    """True if the model function returns an existing model. Training must then use a copy."""

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        saved = SliceReader(checkpoint)

        def tensor(name: str) -> Tensor:
            if name in saved.shapes:
                shape = torch.Size(saved.shapes[name])
                return saved.read(name, WEIGHT, 0, shape.numel()).view(shape)
            value = self.untrained[name]
            if value.is_floating_point():
                # Round frozen weights as training did, so that the export is the same model.
                rounded = record.recipe.precision == "bf16"
                value = (value.bfloat16() if rounded else value).float()
            return value.clone(memory_format=torch.contiguous_format)

        def write(folder: Path) -> None:
            # Write a tied weight under each of its names, or load_state_dict would miss a key.
            state = {key: tensor(name) for key, name in self.tensor_names.items()}
            safetensors.torch.save_file(state, folder / WEIGHTS, metadata={"format": "pt"})
            write_card(folder, SavedStep(run, record, checkpoint))

        publish(run / MODEL, write)


def summarize(
    function: Callable[[], Any], optimizer: Any, seed: int, strategy: str
) -> ModelSummary:
    seed_everything(seed, "weights")
    with error_context("The model function"):
        model = build_model(function)
    tensor_names = _tensor_names(model)
    untrained = {n: p.detach() for n, p in model.named_parameters() if not p.requires_grad}
    untrained |= {name: p.detach() for name, p in model.named_parameters() if not p.numel()}
    untrained |= persistent_buffers(model)
    template = make_template(optimizer, model, strategy) if callable(optimizer) else None
    fingerprint = model_hash(model)
    parameters = [weakref.ref(parameter) for parameter in trainable_parameters(model).values()]
    del model
    if any(parameter() is not None for parameter in parameters):
        gc.collect()
    reused = any(parameter() is not None for parameter in parameters)
    return ModelSummary(fingerprint, tensor_names, untrained, template, reused)


def build_model(function: Callable[[], Any]) -> nn.Module:
    model = function()
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model function returned a {type(model).__name__}. Return one torch.nn.Module."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise InputError(
                f"{name} has no values yet. Build the model on the CPU, and run a lazy module "
                "once inside the model function."
            )
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise InputError(f"{name} is {parameter.dtype}, and isotrain trains in float32.")
    if not trainable_parameters(model):
        raise InputError("The model has no parameter with requires_grad=True to train.")
    return model


def model_hash(model: nn.Module) -> str:
    """Hash the model's repr, each parameter's name and shape, and the frozen weights' values."""
    parameters = [
        (name, tuple(p.shape) if p.requires_grad else p)
        for name, p in model.named_parameters(remove_duplicate=False)
    ]
    return content_hash([without_addresses(repr(model)), parameters])


def _tensor_names(model: nn.Module) -> dict[str, str]:
    tensors = [*model.named_parameters(), *persistent_buffers(model).items()]
    names = {id(tensor): name for name, tensor in reversed(tensors)}
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        if id(value) not in names:
            raise InputError(
                f"{key} in the model's state_dict is neither a parameter nor a buffer, so a "
                "checkpoint can't hold it. Keep that state with register_buffer."
            )
    return {key: names[id(value)] for key, value in state.items()}
