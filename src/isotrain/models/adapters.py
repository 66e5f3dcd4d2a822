"""Turn a peft adapter, from any program, and its base model into one plain model."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import InputError
from isotrain.models.building import Architecture
from isotrain.models.deferred import Deferred, values_of
from isotrain.models.remote_code import model_code_of
from isotrain.models.saving import Values, on_disk, save_model
from isotrain.models.source import ADAPTER_CONFIG, Source, load_config, load_tokenizer
from isotrain.models.tokens import embedding_tables, grow, start_rows
from isotrain.models.weight_files import read_weights

_HEADS = {
    "CausalLM": ("CAUSAL_LM", "CausalLM", "LMHeadModel", "ForConditionalGeneration"),
    "SequenceClassification": ("SEQ_CLS", "SequenceClassification"),
    "TokenClassification": ("TOKEN_CLS", "TokenClassification"),
    "MaskedLM": ("MaskedLM",),
}
_CLASSIFIERS = (
    ".classifier.weight",
    ".classifier.out_proj.weight",
    ".classification_head.out_proj.weight",
    ".score.weight",
)
_PREFIX = "base_model.model."


def read_adapter_config(adapter: Source) -> dict[str, Any]:
    path = adapter.folder / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Fetch or save the adapter again.") from None
    if not settings.get("base_model_name_or_path"):
        raise InputError(
            f"The adapter {adapter.name} doesn't name its base model. Set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    if "num_virtual_tokens" in settings:
        raise InputError(
            f"{adapter.name} is a {settings.get('peft_type')} adapter, which can't be merged into "
            "a model's weights. Use a LoRA adapter, or the base model."
        )
    if settings.get("layer_replication"):
        raise InputError(
            f"{adapter.name} repeats layers of its base model, so it can't be merged into that "
            "model's weights. Use an adapter without layer_replication, or the base model."
        )
    return settings


def merged_config(adapter: Source, base: Source) -> Any:
    """The config of the merged model. peft saves none, so the head's size is read from weights."""
    if (adapter.folder / "config.json").is_file():
        return load_config(adapter)
    config = load_config(base)
    for name, shape in _shapes(adapter).items():
        if name.endswith(_CLASSIFIERS) and shape[0] != config.num_labels:
            config.num_labels = shape[0]
    return config


def write_merged(adapter: Source, base: Source, folder: Path, scratch: Path) -> None:
    """Write the config and the merged weights, in fp32."""
    from isotrain.models import quantization
    from isotrain.models.lora import merge_adapters

    settings, config = read_adapter_config(adapter), merged_config(adapter, base)
    stored, compute_dtype = load_config(base), quantization.read_settings(adapter.folder)
    architecture = Architecture(_auto_class(settings, stored), config)
    rows = getattr(stored.get_text_config(), "vocab_size", None)
    loaded = architecture.with_vocabulary(rows).pretrained(base.folder)
    model, shapes = loaded.model, _shapes(adapter)
    if rows and (size := _vocabulary_size(adapter, model, shapes, config) or rows) != rows:
        grow(model, size)
        if added := list(range(rows, size)):  # The adapter may not hold all of them.
            start_rows(model, dict.fromkeys(embedding_tables(model), added), seed=0)
    for parameter in _written_by_peft(model, settings, shapes):
        parameter.data = on_disk(parameter, torch.float32, scratch)
    # A weight that neither of them holds is random. It is left out, so that it is seen as missing.
    random = {name for name in loaded.new_weights if _PREFIX + name not in shapes}
    quantization.import_bitsandbytes_offline()
    try:
        adapted = _with_adapter(model, adapter.folder)
        values: Values = values_of
        if compute_dtype is not None:
            values = quantization.with_rounded_layers(adapted, values, compute_dtype)
        save_model(*merge_adapters(adapted, values), folder, without=random)
    except (MemoryError, OSError, InputError):
        raise
    except Exception as error:  # Each of peft's methods has errors of its own.
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"Can't merge the adapter {adapter.name} into {base.name}: {reason}. Check "
            f"base_model_name_or_path and task_type in its {ADAPTER_CONFIG}."
        ) from None


def _written_by_peft(model: Any, settings: dict[str, Any], held: Collection[str]) -> set[Tensor]:
    """The base weights that must be fp32 before peft loads the adapter, or it would round."""
    # Some methods, such as PiSSA, change the base weights or derive their own from them.
    is_plain = settings.get("init_lora_weights") in (True, False, "gaussian")
    names = {name.removeprefix(_PREFIX).replace(".base_layer.", ".") for name in held}
    return {
        parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if (parameter.dtype != torch.float32 or isinstance(parameter, Deferred))
        and (name in names or not is_plain)
    }


def _with_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    tables = tuple(f"{_PREFIX}{name}." for name in embedding_tables(model))
    settings: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    adapted = PeftModel.from_pretrained(model, folder, **settings)
    report = adapted.load_adapter(folder, "default", **settings)  # Only this call gives a report.
    # peft saves a resized table under several names, and loads it from one of them.
    unused = [name for name in report.unexpected_keys if not name.startswith(tables)]
    if unmatched := [*report.missing_keys, *unused]:
        raise ValueError(f"their layers differ, as {unmatched[0]} shows")
    return adapted


def _auto_class(settings: dict[str, Any], base_config: Any) -> str:
    saved_as = (settings.get("auto_mapping") or {}).get("base_model_class")
    name = settings.get("task_type") or saved_as or (base_config.architectures or [""])[0]
    if (code := model_code_of(base_config)) and (own := code.auto_class_of([name])):
        return own
    heads = (head for head, endings in _HEADS.items() if name.endswith(endings))
    head = next(heads, None)
    if name == "SEQ_2_SEQ_LM" or (head == "CausalLM" and base_config.is_encoder_decoder):
        head = "Seq2SeqLM"
    return f"AutoModelFor{head}" if head else "AutoModel"


def _vocabulary_size(
    adapter: Source, model: Any, shapes: dict[str, list[int]], config: Any
) -> int | None:
    """The number of rows that the embeddings had when the adapter was trained."""
    table = next(name for name, m in model.named_modules() if m is model.get_input_embeddings())
    for name, shape in shapes.items():
        if name.startswith(f"{_PREFIX}{table}.") and name.endswith(".weight"):
            return shape[0]
        if name == f"{_PREFIX}{table}.lora_embedding_A":
            return shape[1]
    size: int = config.get_text_config().vocab_size
    if any(name.endswith("trainable_tokens_delta") for name in shapes):
        with suppress(InputError):
            return max(size, len(load_tokenizer(adapter)))
    return size


def _shapes(adapter: Source) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in read_weights(adapter).items()}
