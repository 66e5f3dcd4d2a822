"""Build a model the same way for every strategy. Stored weights are memory-mapped, not copied."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from isotrain.engine.running_stats import gains_beside_statistics
from isotrain.errors import InputError, did_you_mean
from isotrain.models import heads
from isotrain.models.lazy_weights import defer_draws, deferring_copies
from isotrain.models.remote_code import model_code_of
from isotrain.models.source import Source, loading_weights

_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Architecture:
    auto_class: str
    """The name of a transformers class, such as "AutoModelForCausalLM"."""
    config: Any
    head_ids: heads.HeadIds | None = None
    """Where the rows of the stored head go, if its labels are not those of `config`."""

    def fresh(self) -> Any:
        """Build the model with random weights, drawn from torch's global generator."""
        config = copy.deepcopy(self.config)
        if code := model_code_of(config):
            with code.failures_explained("build the model"):
                # The name is private. The public one would look for the code by the config's path.
                return code.model_class(self.auto_class)._from_config(config, dtype=torch.float32)
        auto_class = getattr(transformers, self.auto_class)
        return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def from_seed(self, seed: int) -> Any:
        """Build the model with random weights. Each is drawn when first used, from its own seed."""
        model = self.skeleton()
        defer_draws(model, self.skeleton(), self.fresh, seed)
        return model

    def skeleton(self) -> Any:
        """Build the model with real buffers, but with its parameters on the meta device."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            model = self.fresh()
        model.tie_weights()
        return model

    def shapes(self) -> Any:
        """Build it all on the meta device. Unlike `skeleton`, no weight exists even briefly."""
        with torch.device("meta"):
            return self.fresh()

    def output_layers(self) -> list[str]:
        """The names of a classifier's last layers, which differ between model families."""
        return heads.output_layers(*(self._with_labels(count).skeleton() for count in (2, 3)))

    def _with_labels(self, count: int) -> "Architecture":
        return Architecture(self.auto_class, heads.with_label_count(self.config, count))

    def with_vocabulary(self, size: int | None) -> "Architecture":
        """The same model with `size` tokens. None leaves it as it is."""
        if size is None:
            return self
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = size
        return replace(self, config=config)

    def pretrained(self, folder: Path) -> "Loaded":
        """Memory-map the weights, and initialise missing ones at random.

        A weight that must be converted, or joined from several, is copied when it is first used.
        """
        if self.head_ids is not None:
            stored = self._with_labels(len(self.head_ids)).pretrained(folder)
            drawn = heads.relabel(stored.model, self.output_layers(), self.head_ids, self.config)
            return replace(stored, new_weights=sorted({*stored.new_weights, *drawn}))
        code = model_code_of(self.config)
        kind = code.model_class(self.auto_class) if code else getattr(transformers, self.auto_class)
        with code.failures_explained("load the weights") if code else loading_weights(folder):
            dtype = _stored_dtype(folder)
            with deferring_copies():
                model, report = kind.from_pretrained(
                    folder,
                    config=self.config,
                    dtype=dtype,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    use_kernels=False,  # It would fetch code from the hub.
                    trust_remote_code=False,  # Or it would import the folder's custom_generate.
                )
        # transformers leaves such buffers blank, unless the model's code initialises them again.
        if dtype != torch.float32 or code:
            _restore_computed_buffers(model, self.skeleton())
        shapes = {name: tuple(stored) for name, stored, _ in sorted(report["mismatched_keys"])}
        ignored = {*report["unexpected_keys"], *_dropped_quietly(model, folder)}
        return Loaded(model, sorted({*report["missing_keys"], *shapes}), sorted(ignored), shapes)


@dataclass(frozen=True)
class Loaded:
    model: Any
    new_weights: list[str] = field(default_factory=list)
    """The names of the weights that were initialised at random, such as a new head's."""
    ignored_weights: list[str] = field(default_factory=list)
    """The names of the stored weights that the model has no place for."""
    stored_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For the new weights that the files hold in another shape, that shape."""

    @property
    def new_in_use(self) -> list[str]:
        """A model without a head is used for its last states, and so not for its pooler."""
        is_bare = self.model.base_model is self.model
        return [name for name in self.new_weights if not (is_bare and name.startswith("pooler."))]


def _dropped_quietly(model: Any, folder: Path) -> Iterator[str]:
    """The stored weights that transformers leaves out of its report, such as a vision tower's."""
    # The name is private, but nothing else lists them.
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    known = {name.removeprefix(f"{model.base_model_prefix}.") for name in model.state_dict()}
    for path in Source("", folder, None).weight_files():
        if patterns and path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                names = [name for name in file.keys() if name.endswith(".weight")]  # noqa: SIM118
            for name in names:
                unknown = name.removeprefix(f"{model.base_model_prefix}.") not in known
                if unknown and any(re.search(pattern, name) for pattern in patterns):
                    yield name


def _stored_dtype(folder: Path) -> torch.dtype:
    """Return bf16 or fp16 if all weights are stored in it, else fp32. The config can be wrong."""
    types: set[str] = set()
    for path in Source("", folder, None).weight_files():
        if path.suffix != ".safetensors":
            return torch.float32
        with safe_open(path, "numpy") as file:
            types.update(file.get_slice(name).get_dtype() for name in file.keys())  # noqa: SIM118
    floats = [name for name in types if "F" in name]
    return _HALF_TYPES.get(floats[0], torch.float32) if len(floats) == 1 else torch.float32


def _restore_computed_buffers(model: nn.Module, skeleton: nn.Module) -> None:
    """Undo the rounding of buffers that a model computes, such as Gemma's embedding scale."""
    stored = skeleton.state_dict().keys()
    for name, exact in skeleton.named_buffers():
        buffer = model.get_buffer(name)
        buffer.data = buffer.data.to(exact.dtype) if name in stored else exact


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Freeze matching weights. `layer.0` matches `bert.layer.0.bias`, but not `layer.01.bias`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [
            p for name, p in parameters.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        ]
        if not matches:
            parts = {part for name in parameters for part in name.split(".")}
            raise InputError(
                f"--freeze {pattern} matches no weight. Weights have names such as "
                f"{next(iter(parameters))}.{did_you_mean(pattern, parts)}"
            )
        for parameter in matches:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("--freeze leaves nothing to train. Freeze less.")


def enable_gradient_checkpointing(model: Any) -> None:
    from isotrain.models.dropout import checkpoint_contexts  # It imports torch's compiler.

    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} doesn't support --gradient-checkpointing.")
    model.activation_checkpointing_enable(
        {"use_reentrant": False, "context_fn": checkpoint_contexts}
    )


def dtype_of(name: str, model: Any, dtype: torch.dtype) -> torch.dtype:
    """A weight's type in a model of type `dtype`. transformers keeps some weights in fp32."""
    patterns = (pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype))
    return torch.float32 if any(re.search(pattern, name) for pattern in patterns) else dtype


def ready_for_inference(
    architecture: Architecture, folder: Path, device: torch.device, dtype: torch.dtype
) -> Any:
    loaded = architecture.pretrained(folder)
    if loaded.new_in_use:
        raise InputError(
            f"The model in {folder} was not trained for this task: it has no "
            f"{', '.join(loaded.new_in_use[:3])}. Train it first, or check --task."
        )
    in_fp32 = gains_beside_statistics(loaded.model)
    for name, parameter in loaded.model.named_parameters():
        own = torch.float32 if parameter in in_fp32 else dtype_of(name, loaded.model, dtype)
        parameter.data = parameter.data.to(device, own)
    return loaded.model.to(device).eval()
