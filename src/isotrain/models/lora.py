"""LoRA adapters, through peft."""

from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain.config.recipe import ModelChoice
from isotrain.errors import InputError, did_you_mean
from isotrain.models.building import Loaded


def add_adapters(loaded: Loaded, choice: ModelChoice) -> Any:
    """Add LoRA adapters. Only they, a classifier's head and other new weights are trained."""
    model = loaded.model
    output_layer = model.get_output_embeddings()
    whole = {name.rpartition(".")[0] for name in loaded.new_weights}
    if output_layer is None:
        heads = (name for name, child in model.named_children() if child is not model.base_model)
        whole |= {name for name in heads if list(model.get_submodule(name).parameters())}
    whole = {name for name in whole if not any(name.startswith(f"{outer}.") for outer in whole)}

    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not output_layer
        and not any(f"{name}.".startswith(f"{outer}.") for outer in whole)
    }
    targets = _matching(choice.lora_targets, list(linear)) if choice.lora_targets else list(linear)
    assert choice.lora_rank is not None
    config = LoraConfig(
        r=choice.lora_rank,
        lora_alpha=choice.lora_alpha or 2 * choice.lora_rank,  # type: ignore[arg-type]
        lora_dropout=choice.lora_dropout,
        target_modules=targets,
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=all(isinstance(linear[name], Conv1D) for name in targets),
    )
    return get_peft_model(model, config)


def _matching(wanted: list[str], names: list[str]) -> list[str]:
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in names})
            raise InputError(
                f"--lora-targets {target} matches no linear layer outside the head. This model "
                f"has {', '.join(known)}.{did_you_mean(target, known)}"
            )
    return [name for name in names if any(f".{name}".endswith(f".{t}") for t in wanted)]
