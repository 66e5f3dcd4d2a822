"""What an image costs in a pass, in tokens and in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from isotrain.engine.seeds import generators_restored
from isotrain.models.building import Architecture
from isotrain.models.configs import has_class

AUTO_CLASS = "AutoModelForImageClassification"
_STRIDE = 32
"""The side of the square that one position in a convolutional network's last stage stands for."""
_USUAL_SIDE = 224
_ROWS = 2
"""BatchNorm refuses to train on one value."""


def vision_config(config: Any) -> Any:
    return getattr(config, "vision_config", config)


def classifies_images(config: Any) -> bool:
    return has_class(config, AUTO_CLASS)


def is_plain_transformer(config: Any) -> bool:
    """True for ViT and its like, whose layers all see one token for each patch."""
    config = vision_config(config)
    has_patches = hasattr(config, "patch_size") and hasattr(config, "hidden_size")
    return has_patches and not hasattr(config, "depths")


def image_tokens(config: Any, size: tuple[int, int]) -> int:
    """A fixed cut counts these, so stored runs depend on them."""
    if is_plain_transformer(config):
        high, wide = _pair(vision_config(config).patch_size)
        return (size[0] // high) * (size[1] // wide) + 1
    return -(-size[0] // _STRIDE) * -(-size[1] // _STRIDE)


def traced_token_bytes(config: Any) -> int:
    """Run a copy of the model that has no weights, and count what autograd keeps in fp32.

    A network with stages has no one width or length that a formula could start from.
    """
    size = _pair(getattr(config, "image_size", _USUAL_SIDE))
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        whole = tensor if tensor._base is None else tensor._base
        if not isinstance(whole, torch.nn.Parameter):
            kept[id(whole)] = whole
        return tensor

    with generators_restored():
        model = Architecture(AUTO_CLASS, config).shapes().train()
        with torch.enable_grad(), saved_tensors_hooks(keep, lambda tensor: tensor):
            model(torch.empty(_ROWS, getattr(config, "num_channels", 3), *size, device="meta"))
    sizes = [tensor.nbytes for tensor in kept.values()]
    # While a layer is differentiated, the gradients of its input and output exist too.
    return (sum(sizes) + 2 * max(sizes)) // (_ROWS * image_tokens(config, size))


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
