"""Turn off dropout and BatchNorm's batch statistics in the steps whose gradients are compared."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from isotrain.checks.audit.hooks.patching import Call, wrap
from isotrain.checks.audit.hooks.state import WorkerState
from isotrain.system.overrides import replaced

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_DROPOUT_P = 4  # The position of `dropout_p` among scaled_dot_product_attention's arguments.


def disable_dropout(state: WorkerState) -> None:
    def dropout(original: Call, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return input if state.probing else original(input, *args, **kwargs)

    def attention(original: Call, *args: Any, **kwargs: Any) -> Any:
        if state.probing and len(args) > _DROPOUT_P:
            args = (*args[:_DROPOUT_P], 0.0, *args[_DROPOUT_P + 1 :])
        elif state.probing:
            kwargs["dropout_p"] = 0.0
        return original(*args, **kwargs)

    for name in _DROPOUTS:
        wrap(functional, name, dropout)
    wrap(functional, "scaled_dot_product_attention", attention)


def call_without_noise(call: Call, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Recurrent layers have dropout of their own, and BatchNorm mixes the rows of a batch."""
    if isinstance(module, nn.RNNBase):
        name, value = "dropout", 0.0
    elif getattr(module, "track_running_stats", False):
        name, value = "training", False
    else:
        return call(module, *args, **kwargs)
    with replaced(module, name, value):
        return call(module, *args, **kwargs)
