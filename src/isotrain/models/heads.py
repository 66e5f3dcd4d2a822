"""Give a trained head other labels, by moving the rows of its output layer.

A head with the labels [cat, dog, fox] that is trained on [ant, cat, dog] has the `head_ids`
[1, 2, None]: for each stored row, the id that its label has from here on, or None to drop it.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

HeadIds = list[int | None]

_WITHOUT_CLASSES = ("Model", "LM", "Generation", "PreTraining", "QuestionAnswering")


@dataclass(frozen=True)
class HeadChange:
    head_ids: HeadIds | None = None
    """None if the weights are loaded as they are stored."""
    notice: str | None = None
    adds_labels: bool = False
    starts_anew: bool = False


def has_head(config: Any, kind: str) -> bool:
    """Whether the model was saved with a head of `kind`, such as "TokenClassification"."""
    names = config.architectures or []
    if any(name.endswith(kind) for name in names):
        return True
    # People's own classes have any name, but a config with class names comes from a classifier.
    is_bare = any(name.endswith(_WITHOUT_CLASSES) for name in names)
    return names_its_labels(config) and not is_bare and not has_other_head(config, kind)


def has_other_head(config: Any, kind: str) -> bool:
    """Whether the model has a head of another kind, whose weights may have the same names."""
    names = config.architectures or []
    heads = ("SequenceClassification", "TokenClassification", "MultipleChoice")
    return any(name.endswith(heads) and not name.endswith(kind) for name in names)


def names_its_labels(config: Any) -> bool:
    """False for LABEL_0, LABEL_1 and so on, which transformers writes when it has no names."""
    return any(name != f"LABEL_{number}" for number, name in config.id2label.items())


def with_label_count(config: Any, count: int) -> Any:
    config = copy.deepcopy(config)
    config.num_labels, config.problem_type = count, None
    return config


def output_layers(two: nn.Module, three: nn.Module) -> list[str]:
    """Name the layers with a row for each label, given a model with two labels and with three."""
    return [
        name
        for name, layer in two.named_modules()
        if isinstance(layer, nn.Linear)
        and layer.weight.shape != three.get_parameter(f"{name}.weight").shape
    ]


def trains_any(model: nn.Module, layers: list[str]) -> bool:
    """Whether one of `layers` is trained, or the copy that peft makes of it."""
    return bool(trained_in(model, layers))


def trained_in(model: nn.Module, layers: list[str]) -> dict[str, nn.Parameter]:
    """The trained parameters of `layers`, by name."""
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        for path in [f".{name}".replace(".modules_to_save.default", "")]
        if parameter.requires_grad and any(f".{layer}." in path for layer in layers)
    }


def relabel(model: Any, layers: list[str], head_ids: HeadIds, config: Any) -> list[str]:
    """Give a loaded model the labels of `config`. Return the names of weights drawn anew."""
    drawn = []
    for prefix in layers:
        layer = model.get_submodule(prefix)
        layer.out_features = config.num_labels
        for name, stored in list(layer.named_parameters()):
            rows = stored.new_zeros(config.num_labels, *stored.shape[1:])
            if any(number is not None for number in head_ids):
                _move_rows(stored.detach(), rows, head_ids)
            else:
                drawn.append(f"{prefix}.{name}")
                if name == "weight":
                    rows.normal_(std=getattr(config, "initializer_range", None) or 0.02)
            setattr(layer, name, nn.Parameter(rows))
    for name in ("id2label", "label2id", "problem_type"):
        setattr(model.config, name, copy.copy(getattr(config, name)))
    for module in model.modules():
        if hasattr(module, "num_labels"):
            module.num_labels = config.num_labels
    return drawn


def _move_rows(stored: Tensor, rows: Tensor, head_ids: HeadIds) -> None:
    kept = [row for row, number in enumerate(head_ids) if number is not None]
    rows[[number for number in head_ids if number is not None]] = stored[kept]
    for count, added in enumerate(n for n in range(len(rows)) if n not in head_ids):
        # Halfway between two rows, a score never beats both. The mean of many rows would be as
        # safe, but it is near zero and takes hundreds of steps to catch up.
        pair = [kept[(count + offset) % len(kept)] for offset in (0, len(kept) // 2)]
        # A lone row would tie with its own mean, so the dropped rows then count too.
        rows[added] = (stored[pair] if len(kept) > 1 else stored).mean(0, dtype=torch.float32)
