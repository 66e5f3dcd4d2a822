"""While gradients are sampled, switch off what makes a row's gradient depend on chance or batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from isotrain.checks.audit.observing.patching import wrap
from isotrain.checks.audit.observing.progress import Progress

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_DROPOUT_P = 4  # Its place among attention's arguments.


def silence_dropout(progress: Progress) -> None:
    def dropout(original: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return input if progress.probing else original(input, *args, **kwargs)

    def attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if progress.probing and len(args) > _DROPOUT_P:
            args = (*args[:_DROPOUT_P], 0.0, *args[_DROPOUT_P + 1 :])
        elif progress.probing:
            kwargs["dropout_p"] = 0.0
        return original(*args, **kwargs)

    for name in _DROPOUTS:
        wrap(functional, name, dropout)
    wrap(functional, "scaled_dot_product_attention", attention)


def call_without_noise(
    call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Recurrent layers have dropout of their own, and BatchNorm mixes the rows of a batch."""
    if isinstance(module, nn.RNNBase):
        name, value = "dropout", 0.0
    elif getattr(module, "track_running_stats", False):
        name, value = "training", False
    else:
        return call(module, *args, **kwargs)
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        return call(module, *args, **kwargs)
    finally:
        setattr(module, name, before)
