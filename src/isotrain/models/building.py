"""Build a model the same way for every strategy, without taking memory for stored weights."""

import copy
import json
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from isotrain.errors import InputError, did_you_mean
from isotrain.models.source import Source, first_line

_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Architecture:
    auto_class: str
    """Such as "AutoModelForCausalLM"."""
    config: Any

    def fresh(self) -> Any:
        """With new weights, drawn from torch's global generator."""
        auto_class = getattr(transformers, self.auto_class)
        return auto_class.from_config(copy.deepcopy(self.config), dtype=torch.float32)

    def skeleton(self) -> Any:
        """With real buffers, and parameters that have a shape and no memory."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            model = self.fresh()
        model.tie_weights()
        return model

    def pretrained(self, folder: Path) -> "Loaded":
        """Weights stay memory-mapped in their stored type. Those not stored are drawn anew."""
        dtype = _stored_dtype(folder)
        try:
            model, report = getattr(transformers, self.auto_class).from_pretrained(
                folder,
                config=self.config,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # It would fetch code from the hub.
            )
        except MemoryError:
            raise
        except Exception as error:  # safetensors and torch each have errors of their own.
            raise _unreadable(folder, error) from error
        if dtype != torch.float32:
            _restore_computed_buffers(model, self.skeleton())
        return Loaded(
            model, sorted({*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])})
        )


@dataclass(frozen=True)
class Loaded:
    model: Any
    new_weights: list[str] = field(default_factory=list)


def _unreadable(folder: Path, error: Exception) -> InputError:
    return InputError(
        f"Can't load the weights in {folder}: {first_line(error)}. If they are damaged, fetch or "
        "save them again."
    )


def _stored_dtype(folder: Path) -> torch.dtype:
    """The half type that all weights are stored in, or fp32. A config's word may be wrong."""
    types: Counter[str] = Counter()
    for path in Source("", folder, None).weight_files():
        if path.suffix != ".safetensors":
            return torch.float32
        try:
            with path.open("rb") as file:
                size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
                header = json.loads(file.read(size))
        except ValueError as error:
            raise _unreadable(folder, error) from error
        types.update(t["dtype"] for t in header.values() if "F" in t.get("dtype", ""))
    return _HALF_TYPES.get(next(iter(types)), torch.float32) if len(types) == 1 else torch.float32


def _restore_computed_buffers(model: nn.Module, skeleton: nn.Module) -> None:
    """Undo the rounding of buffers that a model computes, such as Gemma's embedding scale."""
    stored = skeleton.state_dict().keys()
    for name, exact in skeleton.named_buffers():
        buffer = model.get_buffer(name)
        buffer.data = buffer.data.to(exact.dtype) if name in stored else exact


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """A pattern matches a weight's name, or any run of its dot-separated parts."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [
            p for name, p in parameters.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        ]
        if not matches:
            parts = {part for name in parameters for part in name.split(".")}
            raise InputError(
                f"--freeze {pattern} matches no weight. Weights have names such as "
                f"{next(iter(parameters))}.{did_you_mean(pattern, parts)}"
            )
        for parameter in matches:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("--freeze leaves nothing to train. Freeze less.")


def enable_gradient_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} doesn't support --gradient-checkpointing.")
    model.activation_checkpointing_enable({"use_reentrant": False})


def save_pretrained(model: Any, folder: Path) -> None:
    from unittest import mock

    # To unwrap a model that isn't wrapped, transformers would import DeepSpeed wherever that is
    # installed, which takes seconds and prints to stdout.
    with mock.patch("transformers.modeling_utils.unwrap_model", lambda model: model):
        model.save_pretrained(folder, max_shard_size="5GB")


def ready_for_inference(
    architecture: Architecture, folder: Path, device: torch.device, dtype: torch.dtype
) -> Any:
    loaded = architecture.pretrained(folder)
    if loaded.new_weights:
        raise InputError(
            f"The model in {folder} was not trained for this task: it has no "
            f"{', '.join(loaded.new_weights[:3])}. Train it first, or check --task."
        )
    for parameter in loaded.model.parameters():
        parameter.data = parameter.data.to(device, dtype)
    return loaded.model.to(device).eval()
