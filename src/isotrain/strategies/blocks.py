"""Find a model's blocks: the modules whose sharded weights can be gathered one at a time."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from isotrain.strategies.objective import LossOutput


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the layers in transformers' `_no_split_modules`, or else the items of ModuleLists.

    No block lies inside another, or shares a weight with the rest of the model.
    """
    # The name is private, but it is how transformers tells every sharding library of its layers.
    marked = {
        class_name
        for module in model.modules()
        for class_name in getattr(module, "_no_split_modules", None) or ()
    }
    candidates = dict(_outermost(model, "", marked)) or dict(_outermost(model, "", None))
    uses = _count_uses(model)
    return {
        name: block
        for name, block in candidates.items()
        if (inside := _count_uses(block)) and all(uses[key] == inside[key] for key in inside)
    }


def copy_views(_unit: nn.Module, _inputs: object, output: object) -> Any:
    """Clone outputs that are views: an in-place write to a view would drop FSDP2's hook on it."""
    if isinstance(output, LossOutput):
        copy = partial(copy_views, _unit, _inputs)
        summaries = {name: copy(each) for name, each in output.summaries.items()}
        return output._replace(loss_sum=copy(output.loss_sum), summaries=summaries)
    if type(output) is tuple:
        return tuple(copy_views(_unit, _inputs, item) for item in output)
    if isinstance(output, Tensor) and output.requires_grad and output._base is not None:
        return output.clone()
    return output


def _outermost(
    parent: nn.Module, prefix: str, class_names: set[str] | None
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if class_names is None:
            has_forward = type(child).forward is not nn.Module.forward
            is_block = isinstance(parent, nn.ModuleList) and has_forward
        else:
            is_block = type(child).__name__ in class_names
        if is_block:
            yield prefix + name, child
        else:
            yield from _outermost(child, f"{prefix}{name}.", class_names)


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
