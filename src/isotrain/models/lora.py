"""Add LoRA adapters to a model and merge them into it, through peft."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import NO_PLAN, WeightPlan
from isotrain.errors import InputError
from isotrain.models.building import Loaded
from isotrain.models.deferred import holding
from isotrain.models.lora_targets import find_targets
from isotrain.models.quantization import import_bitsandbytes_offline
from isotrain.models.saving import Values
from isotrain.models.source import first_line
from isotrain.models.tokens import are_tied, embedding_tables
from isotrain.system.overrides import replaced


def add_adapters(loaded: Loaded, choice: ModelChoice, plan: WeightPlan = NO_PLAN) -> Any:
    """Add LoRA adapters. Only they, a classifier's head, new weights and new tokens are trained."""
    model, targets = loaded.model, find_targets(loaded, choice, plan)
    tables = embedding_tables(model)
    names = list(tables)[:1] if are_tied(tables) else list(tables)  # peft ties the second itself.
    names = [name for name in names if name not in targets.modules + targets.whole]
    rows = dict.fromkeys(names, plan.learnt_tokens) if plan.learnt_tokens else {}
    for name in rows:
        if getattr(tables[name], "padding_idx", None) in plan.learnt_tokens:
            tables[name].padding_idx = None  # torch gives that row no gradient.

    layers = [model.get_submodule(name) for name in targets.modules if name not in tables]
    assert choice.lora_rank is not None
    config = LoraConfig(
        r=choice.lora_rank,
        lora_alpha=choice.lora_alpha or 2 * choice.lora_rank,  # type: ignore[arg-type]
        lora_dropout=choice.lora_dropout,
        target_modules=targets.modules,
        target_parameters=targets.experts or None,
        modules_to_save=targets.whole or None,
        trainable_token_indices=rows or None,
        fan_in_fan_out=bool(layers) and all(isinstance(layer, Conv1D) for layer in layers),
    )
    import_bitsandbytes_offline()
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"peft can't add LoRA adapters to this model: {first_line(error)}. Name other layers "
            "with --lora-targets, or drop --lora-rank."
        ) from None
    if any("Experts" in type(module).__name__ for module in model.modules()):
        # peft shortens the names, and on loading would take a short one to mean the experts too.
        config.target_modules = set(targets.modules)  # type: ignore[assignment]
    return adapted


def save_adapter(model: Any, values: Values, plan: WeightPlan, folder: Path) -> None:
    """Load the adapter's own weights into `model`, in fp32, and save them as peft does."""
    # Rows that were started afresh under an adapted table are in neither the base nor the adapter.
    whole_tables = bool(plan.fresh_rows) and _adapts_a_table(model)
    held = {p for name, p in model.named_parameters() if "default" in name.split(".")}
    if whole_tables:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        held |= {p for table in tables if table is not None for p in table.parameters()}
    for parameter in held:
        parameter.data = values(parameter).float()
    model.save_pretrained(folder, save_embedding_layers=whole_tables)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty template.


def merge_adapters(model: Any, values: Values) -> tuple[Any, Values]:
    """Return the plain model that computes what the adapted one does, and its values.

    The adapter's weights must be in `model`. A base weight is read from `values` and merged in fp32
    only when it is asked for, and the result is not kept.
    """
    output_layer = model.get_output_embeddings()
    unties = output_layer is not None and _adapts_a_table(model)
    if unties:  # If the tables stayed tied, the update of one would change the other too.
        layer = getattr(output_layer, "base_layer", output_layer)
        layer.weight = nn.Parameter(layer.weight.detach(), requires_grad=False)

    # Let peft take its layers out of the model, but only note which of them it would merge.
    postponed: list[Any] = []
    with ExitStack() as undo:
        for layer in (m for m in model.modules() if isinstance(m, BaseTunerLayer)):
            undo.enter_context(replaced(layer, "merge", partial(_note, postponed, layer)))
        plain = model.merge_and_unload()
    if unties:
        plain.config.tie_word_embeddings = False
        plain.config.get_text_config().tie_word_embeddings = False
    layers = defaultdict(list)
    for layer in postponed:
        for parameter in _changed_by(layer):
            layers[parameter].append(layer)
    originals = _split_untied(plain)

    def merged_values(parameter: Tensor) -> Tensor:
        own = originals.get(parameter, parameter)
        return _merged(own, layers[own], values) if own in layers else values(own)

    return plain, merged_values


def _split_untied(model: Any) -> dict[Tensor, Tensor]:
    """Give each name its own parameter, if the config no longer ties it. Returns their sources.

    BERT's output bias has two names. Saved under one, an untied model would load the other as 0.
    """
    if getattr(model.config, "tie_word_embeddings", True):
        return {}
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    seen, originals = set[Tensor](), dict[Tensor, Tensor]()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter in seen and name not in {*tied, *tied.values()}:
            owner, _, attribute = name.rpartition(".")
            twin = nn.Parameter(parameter.detach(), requires_grad=False)
            setattr(model.get_submodule(owner), attribute, twin)
            originals[twin] = parameter
        seen.add(parameter)
    return originals


def _note(layers: list[Any], layer: Any, *_: object, **__: object) -> None:
    layers.append(layer)


def _changed_by(layer: Any) -> list[Tensor]:
    if isinstance(layer, ParamWrapper):  # It adapts one stack of experts among its module's.
        return [layer.get_param()]
    return list(layer.get_base_layer().parameters())


def _merged(wanted: Tensor, layers: list[Any], values: Values) -> Tensor:
    """Run peft's own merge on copies of these layers' weights, and then put the originals back."""
    changed = {parameter for layer in layers for parameter in _changed_by(layer)}
    with ExitStack() as undo:
        for parameter in changed:
            undo.enter_context(holding(parameter, values(parameter).to(torch.float32, copy=True)))
        for layer in layers:
            layer.merge()
            layer.merged_adapters.clear()
            if not changed >= set(_changed_by(layer)):
                kind = type(layer).__name__
                raise ValueError(f"peft's {kind} can't be merged one layer at a time")
        return wanted.data


def _adapts_a_table(model: Any) -> bool:
    try:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return False
    return any(isinstance(table, LoraLayer) for table in tables)
