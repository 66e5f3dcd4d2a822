"""Choose the layers that get LoRA adapters, and describe what is left out."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import WeightPlan
from isotrain.errors import InputError, did_you_mean
from isotrain.models.building import Loaded
from isotrain.models.tokens import are_tied, embedding_tables

# transformers fuses and renames the experts' weights, and users know the names in the files.
_STORED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
_SIZEABLE = 0.01
"""Weights that are left out are named if they are at least this share of the model."""
_TOWER = "which text doesn't pass through"
_ROUTER = "so that tokens keep their experts"
_MAMBA = "because Mamba's code would bypass an adapter"


@dataclass(frozen=True)
class Targets:
    modules: list[str]
    experts: list[str]
    """Parameters that each stack one matrix for every expert."""
    whole: list[str]
    """Modules that are trained in full: a classifier's head, and whatever has new weights."""


def plan_layers(model: Any, choice: ModelChoice) -> WeightPlan:
    """Decide which linear layers to skip and which experts to adapt. `model` needs no weights."""
    skipped = unsuitable_modules(model)
    experts = [name for name in _experts(model) if not is_inside(name, skipped)]
    if wanted := choice.lora_targets:
        experts = [name for name in experts if any(_names(name, target) for target in wanted)]
        if experts and choice.lora_dropout:
            raise InputError(
                f"peft can't apply --lora-dropout to routed experts, such as {experts[0]}. Drop "
                "--lora-dropout, or leave the experts' layers out of --lora-targets."
            )
        for name in skipped:
            if skipped[name] == _MAMBA and any(_names(name, target) for target in wanted):
                raise InputError(f"LoRA can't adapt {name}, {_MAMBA}. Drop it from --lora-targets.")
        skipped = {name: reason for name, reason in skipped.items() if reason == _TOWER}
    return WeightPlan(
        lora_skipped=_in_every_layer(skipped),
        lora_experts=[] if choice.lora_dropout else _in_every_layer(experts),
    )


def find_targets(loaded: Loaded, choice: ModelChoice, plan: WeightPlan) -> Targets:
    model = loaded.model
    output_layer = model.get_output_embeddings()
    whole = {name.rpartition(".")[0] for name in loaded.new_weights}
    if output_layer is None and model.base_model is not model:
        heads = (name for name, child in model.named_children() if child is not model.base_model)
        whole |= {name for name in heads if list(model.get_submodule(name).parameters())}
    whole = {name for name in whole if not any(name.startswith(f"{outer}.") for outer in whole)}

    modules = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not output_layer
        and not is_inside(name, whole)
        and not is_inside(_any_layer(name), plan.lora_skipped)
    ]
    experts = [n for n in _experts(model) if _any_layer(n) in plan.lora_experts]
    experts = [name for name in experts if not is_inside(name, whole)]
    if wanted := choice.lora_targets:
        modules += [name for name in embedding_tables(model) if name not in whole]
        for target in wanted:
            if not any(_names(name, target) for name in [*modules, *experts, *whole]):
                known = sorted({name.rpartition(".")[2] for name in modules + _experts(model)})
                raise InputError(
                    f"--lora-targets {target} matches no linear layer or embeddings that LoRA can "
                    f"adapt. This model has {', '.join(known)}.{did_you_mean(target, known)}"
                )
        modules = [name for name in modules if any(_names(name, target) for target in wanted)]
    tables = [name for name in embedding_tables(model) if name not in whole]
    if plan.learnt_tokens and any(name in modules for name in tables):
        # peft can't both adapt a table and train its rows, so the adapters must learn the tokens.
        modules += [name for name in tables if name not in modules]
    return Targets(modules, experts, sorted(whole))


def describe_targets(model: Any, targets: Targets, choice: ModelChoice) -> list[str]:
    """Say what LoRA leaves out, apart from embeddings, norms and biases, and what it adds."""
    unsuitable, experts, tables = (
        unsuitable_modules(model),
        _experts(model),
        embedding_tables(model),
    )
    trained = {*targets.modules, *targets.experts, *targets.whole}
    sizes: Counter[tuple[str, str]] = Counter()
    for name, parameter in model.named_parameters():
        owner = name.rpartition(".")[0]
        if parameter.ndim < 2 or name.endswith("bias") or is_inside(name, trained):
            continue
        if part := is_inside(name, unsuitable):
            sizes[unsuitable[part], part.rpartition(".")[2]] += parameter.numel()
        elif owner not in tables and not isinstance(model.get_submodule(owner), nn.Embedding):
            reason = "because they are not linear layers"
            if choice.lora_targets:
                reason = "which --lora-targets doesn't name"
            elif name in experts:
                reason = "because peft can't apply --lora-dropout to routed experts"
            sizes[reason, _short(name)] += parameter.numel()

    notices, total = [], sum(parameter.numel() for parameter in model.parameters())
    if targets.experts:
        notices.append(
            f"LoRA adapts the routed experts too ({', '.join(_shorts(targets.experts))}), which "
            "takes memory for a second copy of them. To save it, add --gradient-checkpointing, or "
            "give --lora-targets without them."
        )
    if are_tied(tables) and tables.keys() & set(targets.modules):
        notices.append(
            f"The model ties {' to '.join(tables)}, and LoRA updates them separately. The merged "
            "model will have both tables. To merge the adapter yourself, untie them first."
        )
    for reason in dict.fromkeys(reason for reason, _ in sizes):
        parts = {part: size for (why, part), size in sizes.items() if why == reason}
        share = sum(parts.values()) / total
        if share >= _SIZEABLE or reason in unsuitable.values():
            amount = f"{share:.0%}" if share >= _SIZEABLE else "under 1%"
            notices.append(
                f"LoRA leaves out {', '.join(parts)} ({amount} of the weights), {reason}."
            )
    return notices


def unsuitable_modules(model: Any) -> dict[str, str]:
    """The modules that get no adapter by default, each with the reason."""
    found: dict[str, str] = {}
    has_towers = model.config.get_text_config() is not model.config
    if (
        has_towers
        and not model.config.is_encoder_decoder
        and model.main_input_name != "pixel_values"
    ):
        towers = [c for c in model.base_model.children() if any(True for _ in c.parameters())]
        reads_text = [c for c in towers if model.get_input_embeddings() in c.modules()]
        # Some classes hold the text model's layers directly, with no tower beside them.
        if reads_text and hasattr(reads_text[0], "config"):
            unused = [tower for tower in towers if tower is not reads_text[0]]
            found |= {name: _TOWER for name, module in model.named_modules() if module in unused}
    for parent_name, parent in model.named_modules():
        children = dict(parent.named_children())
        if "experts" in children or "router" in children:
            found |= {f"{parent_name}.{n}": _ROUTER for n in ("gate", "router") if n in children}
        if "A_log" in dict(parent.named_parameters(recurse=False)) and (
            "Mamba" in type(parent).__name__ or model.config.model_type == "falcon_h1"
        ):
            found |= {
                f"{parent_name}.{n}": _MAMBA for n in ("dt_proj", "out_proj") if n in children
            }
    return found


def _experts(model: Any) -> list[str]:
    return [
        f"{module_name}.{name}"
        for module_name, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    ]


def _names(name: str, target: str) -> bool:
    """Whether `target`, from --lora-targets, is the end of `name`."""
    owner, _, last = name.rpartition(".")
    spellings = [name]
    if owner.endswith(".experts"):
        spellings += [owner, *(f"{owner}.{stored}" for stored in _STORED_NAMES.get(last, ()))]
    return any(f".{spelling}".endswith(f".{target}") for spelling in spellings)


def is_inside(name: str, modules: Collection[str]) -> str | None:
    """The outermost of `modules` that is `name` or holds it."""
    return next((p for p in accumulate(name.split("."), "{}.{}".format) if p in modules), None)


def _any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _in_every_layer(names: Iterable[str]) -> list[str]:
    return sorted(set(map(_any_layer, names)))


def _short(parameter: str) -> str:
    parts = parameter.split(".")
    return parts[-2] if parts[-1] == "weight" else ".".join(parts[-2:])


def _shorts(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(_short, parameters)))
