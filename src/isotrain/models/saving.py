"""Save a transformers model as `save_pretrained` does, but without holding its weights.

transformers has no public way to do that. This file uses its private names, and
tests/models/test_saving.py compares the result with that of `save_pretrained`.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from isotrain.models.auto_maps import CONFIG
from isotrain.models.building import Architecture, dtype_of
from isotrain.models.remote_code import model_code_of, save_code
from isotrain.models.source import Source, load_config
from isotrain.models.weight_files import copy_files, read_weights, write_weights
from isotrain.system.overrides import replaced

Values = Callable[[Tensor], Tensor]
"""Reads or computes the values of one of a model's parameters, in any floating-point type."""


def save_model(
    model: Any,
    values: Values,
    folder: Path,
    dtype: torch.dtype = torch.float32,
    without: Collection[str] = (),
) -> None:
    """Write the config and the weights. `values` is asked for one parameter at a time."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    model.config.architectures = [type(model).__name__]
    _set_dtype(model.config, dtype)
    model.config.save_pretrained(folder)
    save_code(model.config, folder / CONFIG)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)

    left_out = {*without, *(model._keys_to_ignore_on_save or ())}
    state = {n: t for n, t in model.state_dict(keep_vars=True).items() if n not in left_out}
    blanks = remove_tied_weights_from_state_dict(_blanks(state, dtype, model), model)
    layout, renamed, groups = _stored_form(model, blanks)

    def read(name: str) -> Tensor:
        return values(state[name]) if isinstance(state[name], torch.nn.Parameter) else state[name]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, stored_name in renamed.items():
            yield stored_name, read(name)
        for group in groups:
            yield from _convert(model, {name: read(name) for name in group}).items()

    write_weights(folder, layout, tensors(), parameters=model.num_parameters())


def copy_model(source: Source, folder: Path, dtype: torch.dtype | None) -> None:
    """Copy the folder of a model or an adapter. With `dtype`, convert its weights."""
    copy_files(source.folder, folder, weights=dtype is None)
    if dtype is not None:
        _convert_weights(source, folder, dtype)
    for code in source.code.values():  # Some of it may be in other repositories.
        code.save(folder)


def _convert_weights(source: Source, folder: Path, dtype: torch.dtype) -> None:
    tensors, skeleton = read_weights(source), None
    if not source.is_adapter:
        config = load_config(source)
        if (skeleton := _as_saved(config)) is not None:
            for copy, original in skeleton.all_tied_weights_keys.items():  # A .bin file has both.
                if {copy, original} <= tensors.keys() and tensors[copy].is_set_to(
                    tensors[original]
                ):
                    del tensors[copy]
        _set_dtype(config, dtype)
        config.save_pretrained(folder)
    layout = _blanks(tensors, dtype, skeleton)
    write_weights(folder, layout, tensors.items(), is_adapter=source.is_adapter)


def _as_saved(config: Any) -> Any:
    """The model on the meta device, if the class that it was saved from is known."""
    names = config.architectures or ()
    if code := model_code_of(config):
        auto_class = code.auto_class_of(names)
        return Architecture(auto_class, config).shapes() if auto_class else None
    known = next((name for name in names if hasattr(transformers, name)), None)
    with torch.device("meta"):
        return getattr(transformers, known)(config) if known else None


def on_disk(values: Tensor, dtype: torch.dtype, scratch: Path) -> Tensor:
    """A copy of `values` in a memory-mapped file, which is deleted with the copy."""
    if not values.numel():
        return values.to(dtype)
    with tempfile.TemporaryFile(dir=scratch) as file:
        # Write, and then map: on a full disk, a store to a mapped page would kill the process.
        file.write(values.detach().to(dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "c")).view(dtype).view(values.shape)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if getattr(part, "dtype", None) is not None:
            _set_dtype(part, dtype)


def _blanks(tensors: dict[str, Tensor], dtype: torch.dtype, model: Any) -> dict[str, Tensor]:
    """Meta tensors of the types to store. What `model` always loads in fp32 stays in fp32."""

    def stored_type(name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        return dtype if model is None else dtype_of(name, model, dtype)

    return {name: _blank(t, stored_type(name, t)) for name, t in tensors.items()}


def _blank(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(like.shape, dtype=dtype, device="meta")


def _stored_form(
    model: Any, blanks: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str], list[list[str]]]:
    """Find how the files name and cut the weights, by converting meta tensors.

    Returns the files' tensors, the stored name of each weight that is stored as it is, and the
    groups of weights that are split or joined together.
    """
    from transformers import core_model_loading as loading

    groups: dict[str, list[str]] = defaultdict(list)
    find_converter = loading.apply_converters

    def note_group(name: str, converters: Any) -> tuple[str, str | None]:
        group, pattern = find_converter(name, converters)
        if pattern is not None:
            groups[group].append(name)
        return group, pattern

    with replaced(loading, "apply_converters", note_group):
        stored = _convert(model, blanks)
    converted = {name for group in groups.values() for name in group}
    stored_names = {tensor: name for name, tensor in stored.items()}
    renamed = {name: stored_names[t] for name, t in blanks.items() if name not in converted}
    # A view would count with the size of its whole storage when the files are cut.
    layout = {name: _blank(tensor, tensor.dtype) for name, tensor in stored.items()}
    return layout, renamed, list(groups.values())


def _convert(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    converted: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    return converted
