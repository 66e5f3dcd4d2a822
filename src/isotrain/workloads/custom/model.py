"""A user's model: built once on the driver to be checked, and written out as a state dict."""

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
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.publishing import publish
from isotrain.runs.record import MODEL, WEIGHTS, RunRecord
from isotrain.runs.slices import SliceReader
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.strategies.optimizer import trainable_parameters
from isotrain.system.failures import error_context
from isotrain.workloads.custom.fingerprints import content_hash, without_addresses
from isotrain.workloads.custom.optimizer import Template, make_template


@dataclass(frozen=True)
class ModelSummary:
    """All that the driver keeps of the model, which is none of its trainable weights."""

    fingerprint: str
    sources: dict[str, str]
    """For each key of the state dict, its tensor's first name. Tied weights share one."""
    untrained: dict[str, Tensor]
    """Frozen weights, and buffers as they start."""
    template: Template | None
    reused: bool
    """The function returns a model that exists already, which training must leave alone."""

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        saved = SliceReader(checkpoint)

        def tensor(name: str) -> Tensor:
            if name in saved.shapes:
                shape = torch.Size(saved.shapes[name])
                return saved.read(name, WEIGHT, 0, shape.numel()).view(shape)
            value = self.untrained[name]
            if value.is_floating_point():
                # Training saw frozen weights rounded to its precision.
                rounded = record.recipe.precision == "bf16"
                value = (value.bfloat16() if rounded else value).float()
            return value.clone(memory_format=torch.contiguous_format)

        def write(folder: Path) -> None:
            # A tied weight is written under each name, or a strict load would miss a key.
            state = {key: tensor(name) for key, name in self.sources.items()}
            safetensors.torch.save_file(state, folder / WEIGHTS, metadata={"format": "pt"})

        publish(run / MODEL, write)


def summarize(
    function: Callable[[], Any], optimizer: Any, seed: int, strategy: str
) -> ModelSummary:
    seed_everything(seed, "weights")
    with error_context("The model function"):
        model = built(function)
    sources = _sources(model)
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
    return ModelSummary(fingerprint, sources, untrained, template, reused)


def built(function: Callable[[], Any]) -> nn.Module:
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
    """Of the layers as they print, each parameter's name and shape, and the frozen values."""
    parameters = [
        (name, tuple(p.shape) if p.requires_grad else p)
        for name, p in model.named_parameters(remove_duplicate=False)
    ]
    return content_hash([without_addresses(repr(model)), parameters])


def _sources(model: nn.Module) -> dict[str, str]:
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
