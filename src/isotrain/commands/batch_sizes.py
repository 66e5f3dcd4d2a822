"""Choose how many rows and tokens `evaluate` and `predict` give a device at once.

The sizes follow from the model and the kind of device, never from the number of workers or from
the memory that happens to be free. So the same command makes the same batches, which round alike.
"""

from typing import Any

from isotrain.models.building import Architecture
from isotrain.workers.machine import Hardware
from isotrain.workloads.text.images import costs

# By device type, and then for one forward pass or for generating text.
CHUNK_ROWS = {"cpu": {False: 512, True: 32}, "cuda": {False: 8192, True: 512}}
# Larger batches are no faster. On a CPU, one pass is fastest while it fits in the cache.
_MOST_TOKENS = {"cpu": {False: 640, True: 16_384}, "cuda": {False: 65_536, True: 524_288}}
_FEWEST_TOKENS = 640
_CPU_BATCH_BYTES = 2**30
# The values that one token holds at once inside a layer, as a multiple of the model's width.
_LAYER_VALUES = 24
# The same for an image model, whose first layers may have 256 channels for every 4 x 4 pixels.
_PIXEL_BLOCK_VALUES = 2**17
# A logit in the model's type, its copy in fp32, and its log-probability.
_LOGIT_BYTES = 12


def batch_tokens(
    architecture: Architecture, hardware: Hardware, value_bytes: int, *, generates: bool
) -> int:
    """The most tokens in a batch. On a GPU, they fill half of what the weights leave."""
    room = _CPU_BATCH_BYTES
    if hardware.device_type == "cuda":
        weights = sum(weight.numel() for weight in architecture.shapes().parameters())
        room = (hardware.memory_bytes - weights * value_bytes) // 2
    config = architecture.config.get_text_config()
    token_bytes = _LAYER_VALUES * getattr(config, "hidden_size", 1024) * value_bytes
    if architecture.auto_class == costs.AUTO_CLASS:
        token_bytes = _PIXEL_BLOCK_VALUES * value_bytes
    elif generates:
        layers = config.per_layer_config if hasattr(config, "num_hidden_layers") else []
        token_bytes += sum(map(_cached_values, layers)) * value_bytes
    elif architecture.auto_class.endswith("LM"):
        token_bytes += config.vocab_size * _LOGIT_BYTES
    most = _MOST_TOKENS[hardware.device_type][generates]
    return max(_FEWEST_TOKENS, min(room // token_bytes, most))


def _cached_values(layer: Any) -> int:
    """The keys and values that a layer keeps for one token. Some layers have no attention."""
    heads = getattr(layer, "num_attention_heads", 0)
    if not heads:
        return 0
    head_width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_width)
