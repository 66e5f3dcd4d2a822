"""Add LoRA adapters to a model and merge them into it, through peft."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import NO_PLAN, WeightPlan
from isotrain.errors import InputError
from isotrain.models.building import Loaded
from isotrain.models.lora_targets import find_targets
from isotrain.models.source import first_line
from isotrain.models.tokens import are_tied, embedding_tables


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


def save_adapter(model: Any, plan: WeightPlan, folder: Path) -> None:
    # Rows that were started afresh under an adapted table are in neither the base nor the adapter.
    whole_tables = bool(plan.fresh_rows) and _adapts_a_table(model)
    model.save_pretrained(folder, save_embedding_layers=whole_tables)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty template.


def merge_adapters(model: Any) -> Any:
    """Return the plain model that computes what the adapted one does."""
    output_layer = model.get_output_embeddings()
    if output_layer is None or not _adapts_a_table(model):
        return model.merge_and_unload()
    # If the tables stayed tied, the update of one would change the other too.
    layer = getattr(output_layer, "base_layer", output_layer)
    layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    merged = model.merge_and_unload()
    merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged


def _adapts_a_table(model: Any) -> bool:
    try:
        tables = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return False
    return any(isinstance(table, LoraLayer) for table in tables)
