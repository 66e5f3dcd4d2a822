"""Count the targets, such as unmasked labels, that a batch's loss averages over."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from isotrain.errors import InputError

CountTargets = Callable[[Any], Any]
"""The user's hook: takes a collated batch, and returns a number or a one-element tensor."""
Counter = Callable[[Any, int], float]
"""Takes a collated batch and its number of rows, and returns its number of targets."""

_MASKED = -100


def counter_for(models: Iterable[nn.Module], hook: CountTargets | None) -> Counter:
    if hook is None:
        return partial(_unmasked_labels, any(map(shifts_labels, models)))
    return partial(_checked, hook)


def shifts_labels(model: nn.Module) -> bool:
    """Whether `model`'s outermost transformers model skips a row's first label, like GPT-2."""
    if "transformers.modeling_utils" not in sys.modules:
        return False
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    found = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if found is None or getattr(found.config, "is_encoder_decoder", False):
        return False
    # The decoder-only forms of BART and similar models expect labels that are already shifted.
    if any(type(child).__name__.endswith("DecoderWrapper") for child in found.children()):
        return False
    # `loss_type` is not enough: transformers infers it from the class name, and misses GPT-2's.
    names = {base.__name__ for base in type(found).__mro__}
    return (
        not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        or LOSS_MAPPING.get(found.loss_type or "") is ForCausalLMLoss
    )


def _unmasked_labels(shifted: bool, batch: Any, rows: int) -> float:
    if not isinstance(batch, Mapping):
        return rows
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch.get("labels")
    else:
        shifted = False
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return rows
    if shifted and labels.ndim > 1:
        labels = labels[..., 1:]
    return int((labels != _MASKED).sum())


def _checked(hook: CountTargets, batch: Any, rows: int) -> float:
    answer = hook(batch)
    try:
        count = float(answer)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise InputError(
            f"count_targets returned {answer!r}. It must return one number, 0 or more: what the "
            "batch's loss was divided by."
        )
    return count
