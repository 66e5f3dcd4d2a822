"""Count the operations that training a transformer takes, from the shapes of its layers.

With every weight trained, this is PaLM's 6 N + 12 L H Q T for each token, where N counts the
matrices that are multiplied. Looking up an embedding is free, and recomputing is not counted.
"""

import math
from collections import Counter
from typing import Any

from torch import nn

from isotrain.engine.utilization import ModelFlops
from isotrain.models.remote_code import model_code_of
from isotrain.strategies.blocks import find_blocks
from isotrain.strategies.optimizer import full_shape

FAMILIES = (
    *("bert", "distilbert", "roberta", "xlm-roberta", "modernbert"),
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "phi3", "olmo2"),
    *("gemma", "gemma2", "gemma3_text"),
    *("mixtral", "olmoe", "qwen2_moe", "qwen3_moe"),
)
"""Each is tested against torch's own counter. Others may share layers or attend in other ways."""
TASKS = ("causal-lm", "sft", "masked-lm", "token-classification")
TASKS_WITH_ONE_ANSWER = ("classification", "regression", "multi-label")
"""In all of these, a row is one sequence. The others have several in a row, or an image."""

# peft merges these layers' adapters into whole matrices, at a cost per pass and not per token.
_MERGING_LAYERS = ("ParamWrapper", "TrainableTokensLayer")


def count_flops(model: Any, task: str) -> ModelFlops | None:
    """`model` may be sharded, adapted or quantised. Returns None if the count might be wrong."""
    config = model.config
    blocks = set(find_blocks(model).values())
    layers = [b for b in blocks if any(_matrix_size(module, config) for module in b.modules())]
    if (
        task not in TASKS + TASKS_WITH_ONE_ANSWER
        or config.model_type not in FAMILIES
        or model_code_of(config)
        or getattr(config, "add_cross_attention", False)
        or any(type(module).__name__ in _MERGING_LAYERS for module in model.modules())
        or len(layers) != config.num_hidden_layers
    ):
        return None
    in_layers = {module for layer in layers for module in layer.modules()}
    heads, windows = config.num_attention_heads, iter(_windows(config))
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)

    per_token, per_pair = 0, Counter[int | None]()
    backward = False  # The backward pass ends at the first layer that has a trained weight.
    for name, module in model.named_modules():
        if module in layers:
            backward |= any(p.requires_grad for p in module.parameters())
            per_pair[next(windows)] += 4 * width * (1 + 2 * backward)
        trained = any(p.requires_grad and _rank(p) > 1 for p in module.parameters(recurse=False))
        sees_one_token = task in TASKS_WITH_ONE_ANSWER and module not in in_layers
        replaced = "original_module" in name.split(".")  # peft trains a copy in its place.
        if not (sees_one_token or replaced):
            # One product each for the output, the input's gradient and the weight's gradient.
            per_token += 2 * _matrix_size(module, config) * (1 + backward + trained)
        backward |= any(p.requires_grad for p in module.parameters(recurse=False))
    return ModelFlops(per_token, per_pair)


def _matrix_size(module: Any, config: Any) -> int:
    """How many of the module's own weights a token is multiplied by."""
    if isinstance(module, nn.Embedding | nn.ParameterDict):
        return 0
    if type(module).__name__ == "Linear4bit":
        return int(module.in_features * module.out_features)
    size = 0
    for shape in map(full_shape, module.parameters(recurse=False)):
        if len(shape) == 2:
            size += math.prod(shape)
        elif len(shape) == 3:  # A stack of experts, of which a token visits a few.
            size += math.prod(shape[1:]) * config.num_experts_per_tok
    return size


def _rank(parameter: nn.Parameter) -> int:
    return len(full_shape(parameter))


def _windows(config: Any) -> list[int | None]:
    """For each layer, the most tokens that a token attends to, if that is limited."""
    # ModernBERT's sliding_window is only the reach to one side.
    window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
