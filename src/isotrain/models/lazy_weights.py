"""Make transformers draw, convert and join each weight only when it is first used.

This needs three of its private names. tests/models/test_lazy_weights.py fails if one moves.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn

from isotrain.engine.seeds import derive
from isotrain.models.deferred import defer, values_of
from isotrain.system.overrides import replaced

Value = TypeVar("Value")


@contextmanager
def deferring_copies() -> Iterator[None]:
    """Within this block, `from_pretrained` leaves the weights in their memory-mapped files.

    It would copy each one that is stored in another type than the model's, and each layer's
    experts, which it stacks into one tensor.
    """
    from transformers import core_model_loading as loading

    def read(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        mapped: Tensor = stored[...]
        if dtype in (None, mapped.dtype):
            return mapped
        return defer(torch.empty_like(mapped, dtype=dtype, device="meta"), lambda: mapped.to(dtype))

    def collect(self: Any, real: Any = loading.WeightConverter.materialize_tensors) -> Any:
        return {
            pattern: [defer(part, partial(values_of, part)) for part in parts]
            for pattern, parts in real(self).items()
        }

    with (
        replaced(loading, "_materialize_copy", read),
        replaced(loading.WeightConverter, "materialize_tensors", collect),
    ):
        yield


def defer_draws(model: Any, template: Any, stock: Callable[[], Any], seed: int) -> None:
    """Give the skeleton `model` random weights, each drawn from a seed of its own.

    `template` is a second skeleton, which stays as transformers built it whatever becomes of
    `model`. `stock` builds the whole model, for weights that can't be drawn alone.
    """
    whole = cache(partial(_with_seed, derive(seed, "weights"), stock))

    def draw(name: str) -> Tensor:
        # A scheme that reads another weight raises this, because that one is on the meta device.
        with suppress(NotImplementedError):
            values = _with_seed(derive(seed, "weights", name), partial(_initialise, template, name))
            if not values.isnan().any():
                return values
        weight: Tensor = whole().get_parameter(name)
        return weight

    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for old, aliases in names.items():
        # A tied weight is drawn as its source is, such as the embeddings and not the output layer.
        source = min(aliases, key=lambda name: name in model.all_tied_weights_keys)
        new = nn.Parameter(defer(old, partial(draw, source)), old.requires_grad)
        for alias in aliases:
            owner, _, leaf = alias.rpartition(".")
            setattr(model.get_submodule(owner), leaf, new)


def _initialise(template: Any, name: str) -> Tensor:
    """Run the model's own initialisation for one weight. All others stay on the meta device."""
    *path, leaf = name.split(".")
    chain = [(template, template)]
    for part in path:
        parent, scheme = chain[-1]
        module = getattr(parent, part)
        chain.append(
            (module, module if isinstance(module, transformers.PreTrainedModel) else scheme)
        )
    owner = chain[-1][0]
    like = getattr(owner, leaf)
    blank = torch.nan if like.is_floating_point() else 0
    weight = nn.Parameter(torch.full_like(like, blank, device="cpu"), like.requires_grad)
    with replaced(owner, leaf, weight):
        # As in transformers, a module's parents come after it, and may draw its weights again.
        for module, scheme in reversed(chain):
            scheme._init_weights(module)
        values: Tensor = getattr(owner, leaf).detach()
    return values


def _with_seed(seed: int, action: Callable[[], Value]) -> Value:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return action()
