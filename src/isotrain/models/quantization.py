"""Hold frozen linear layers in 4 bits under LoRA, as QLoRA does (Dettmers et al. 2023).

bitsandbytes supplies the NF4 kernels. Its own layer is not used, because that quantises on the
device and may round differently there. Here every worker and the export quantise on the CPU.
"""

import json
import logging
import re
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain.errors import InputError
from isotrain.models.deferred import values_of
from isotrain.models.lora_targets import is_inside, unsuitable_modules
from isotrain.models.saving import Values
from isotrain.system.memory import release_freed_memory
from isotrain.system.overrides import replaced

SETTINGS_FILE = "quantization_config.json"
"""In an adapter's folder, the `BitsAndBytesConfig` of the base model that it was trained on."""
_BLOCK = 64
"""The weights that share one fp32 scale, which makes 4.5 bits a weight."""
_BLOCK_BYTES = _BLOCK // 2 + 4
_CHUNK = _BLOCK << 15
_ADAPTER_PARTS = {"lora_A", "lora_B", "modules_to_save", "original_module"}


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(
            "--quantize nf4, and a model that was trained with it, need bitsandbytes, which is not "
            'installed. Run `pip install ".[quantize]"` in isotrain\'s folder.'
        )


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes if it is installed. Call this before peft builds a layer and imports it.

    On a processor with AVX-512 BF16, that import would fetch a kernel from the hub and run it.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError("isotrain fetches no kernels")

    with ExitStack() as undo:
        if find_spec("kernels") is not None:
            undo.enter_context(replaced(import_module("kernels"), "get_kernel", refuse))
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # It would warn of the refusal.
        undo.enter_context(replaced(logger, "disabled", True))
        import_module("bitsandbytes")


def quantized_layers(adapted: Any) -> dict[str, Any]:
    """The layers of a peft model that are held in 4 bits, by name. It needs no weights."""
    model = adapted.get_base_model()
    skipped = unsuitable_modules(model)
    head = model.get_output_embeddings()
    in_head = set(head.modules()) if head is not None else set()
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    frozen = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and owners[layer.weight] == 1
        and layer not in in_head
        and _ADAPTER_PARTS.isdisjoint(name.split("."))
        and not is_inside(name, skipped)
    }
    # A subclass may compute anything, and transformers wouldn't load it in 4 bits either.
    if plain := {n: layer for n, layer in frozen.items() if type(layer) in (nn.Linear, Conv1D)}:
        return plain
    if own := next(iter(frozen.values()), None):
        raise InputError(
            f"This model's linear layers are of its own class, {type(own).__name__}, which can't "
            "be held in 4 bits. Drop --quantize."
        )
    raise InputError("This model has no frozen linear layer to hold in 4 bits. Drop --quantize.")


def quantize_layers(adapted: Any, dtype: torch.dtype) -> None:
    """Replace the layers one at a time, straight from their memory-mapped weights."""
    model = adapted.get_base_model()
    places = defaultdict(list)  # A model may use one layer under several names.
    for name, module in model.named_modules(remove_duplicate=False):
        places[module].append(name)
    for names in [places.pop(layer) for layer in quantized_layers(adapted).values()]:
        replacement = Linear4bit(model.get_submodule(names[0]), dtype)
        for name in names:
            model.set_submodule(name, replacement)
        release_freed_memory()


def with_rounded_layers(adapted: Any, values: Values, dtype: torch.dtype) -> Values:
    """Like `values`, but a quantised layer's matrix is the one that training multiplied by."""
    require_bitsandbytes()
    layers = {layer.weight: layer for layer in quantized_layers(adapted).values()}
    return lambda p: Linear4bit(layers[p], dtype).weight if p in layers else values(p)


def describe_quantization(adapted: Any) -> str:
    count = sum(layer.weight.numel() for layer in quantized_layers(adapted).values())
    share = count / sum(parameter.numel() for parameter in adapted.parameters())
    return (
        f"The frozen linear layers ({share:.0%} of the weights) are held in 4 bits, and the "
        "exported model has their rounded values."
    )


def save_settings(adapted: Any, dtype: torch.dtype, folder: Path) -> None:
    """Write the settings with which transformers loads the same 4-bit base model."""
    quantized = quantized_layers(adapted)
    others = {
        re.sub(r"\.(base_layer|original_module|token_adapter)\b", "", name)
        for name, layer in adapted.get_base_model().named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and name not in quantized
    }
    settings = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "llm_int8_skip_modules": sorted(
            name for name in others if _ADAPTER_PARTS.isdisjoint(name.split("."))
        ),
    }
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def read_settings(folder: Path) -> torch.dtype | None:
    """The type that an adapter's 4-bit base model computed in, or None for a plain base model."""
    path = folder / SETTINGS_FILE
    if not path.is_file():
        return None
    with suppress(ValueError, KeyError, TypeError):
        settings = json.loads(path.read_bytes())
        if settings["bnb_4bit_quant_type"] == "nf4" and not settings["bnb_4bit_use_double_quant"]:
            types = {"float32": torch.float32, "bfloat16": torch.bfloat16}
            return types[settings["bnb_4bit_compute_dtype"]]
    raise InputError(
        f"{path} is not one that --quantize nf4 writes. Restore it, or remove it to merge the "
        "adapter into the unquantised base model."
    )


class Linear4bit(nn.Module):
    """A frozen linear layer. Its matrix is whole only during a product, forward or backward."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._transposed, self._dtype = isinstance(layer, Conv1D), dtype
        matrix = values_of(layer.weight).T if self._transposed else values_of(layer.weight)
        self.out_features, self.in_features = matrix.shape
        # The scales are among its bytes, so a strategy shards them too, and never rounds them.
        self.packed = nn.Parameter(_quantize(matrix), requires_grad=False)
        self.register_parameter("bias", layer.bias)

    @property
    def weight(self) -> Tensor:
        """The rounded matrix, laid out as the original's, for code that reads it directly."""
        matrix = _dequantize(self.packed, [self.out_features, self.in_features], self._dtype)
        return matrix.T if self._transposed else matrix

    def forward(self, values: Tensor) -> Tensor:
        if not values.is_meta and torch.is_autocast_enabled(values.device.type):
            values = values.to(torch.get_autocast_dtype(values.device.type))
        bias = None if self.bias is None else self.bias.to(values.dtype)
        shape = [self.out_features, self.in_features]
        outputs: Tensor = _product(values, self.packed, bias, shape, self._dtype, False)
        return outputs


# One opaque operator, so that neither autograd nor torch.compile keeps the whole matrix.
@torch.library.custom_op("isotrain::nf4_product", mutates_args=())
def _product(
    values: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    shape: list[int],
    dtype: torch.dtype,
    backward: bool,
) -> Tensor:
    matrix = _dequantize(packed, shape, dtype).to(values.dtype)
    with torch.autocast(values.device.type, enabled=False):
        return nn.functional.linear(values, matrix.T if backward else matrix, bias).contiguous()


@_product.register_fake
def _blank_product(values: Tensor, *others: Any) -> Tensor:
    *_, shape, _, backward = others
    return values.new_empty((*values.shape[:-1], shape[1] if backward else shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, _, ctx.shape, ctx.dtype, ctx.is_backward = inputs
    ctx.save_for_backward(packed)


def _gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (packed,) = ctx.saved_tensors
    return _product(gradient, packed, None, ctx.shape, ctx.dtype, not ctx.is_backward), *[None] * 5


_product.register_autograd(_gradient, setup_context=_remember)


@cache
def _kernels() -> Any:
    require_bitsandbytes()
    import_bitsandbytes_offline()
    return import_module("bitsandbytes.functional")


def _parts(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes, which are two to a byte, and of the blocks' scales that follow them."""
    end = len(packed) // _BLOCK_BYTES * _BLOCK // 2
    return packed[:end].view(-1, 1), packed[end:].view(torch.float32)


def _quantize(matrix: Tensor) -> Tensor:
    """The last block is filled up with zeros."""
    flat, blocks = matrix.reshape(-1), -(-matrix.numel() // _BLOCK)
    packed = flat.new_empty(blocks * _BLOCK_BYTES, dtype=torch.uint8)
    codes, scales = _parts(packed)
    # The kernel makes several fp32 copies of its input, so give it a piece at a time.
    for start in range(0, len(flat), _CHUNK):
        piece = flat[start : start + _CHUNK].float()
        piece = nn.functional.pad(piece, (0, -len(piece) % _BLOCK))
        some_codes, state = _kernels().quantize_4bit(piece, blocksize=_BLOCK, quant_type="nf4")
        codes[start // 2 : (start + _CHUNK) // 2] = some_codes
        scales[start // _BLOCK : (start + _CHUNK) // _BLOCK] = state.absmax
    return packed


def _dequantize(packed: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    # An FSDP that gathers every weight in bf16 loses nothing: bf16 holds any byte exactly.
    kernels, (codes, scales) = _kernels(), _parts(packed.to(torch.uint8))
    state = kernels.QuantState(
        scales, (len(scales), _BLOCK), blocksize=_BLOCK, quant_type="nf4", dtype=dtype
    )
    blocks: Tensor = kernels.dequantize_4bit(codes, state)
    return blocks.view(-1)[: shape[0] * shape[1]].view(shape)
