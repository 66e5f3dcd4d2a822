"""Make FSDP2 gather a block's matrices in autocast's type, and its other weights in fp32.

FSDP2's own mixed precision would also round the norms, and so train another model than ddp.
Choosing by parameter needs its private names. tests/strategies/test_half_gathers.py checks them.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy


def gather_matrices_in(dtype: torch.dtype, block: Any) -> None:
    """`block` is sharded, and reads its linear layers' weights only in products under autocast."""
    from transformers.pytorch_utils import Conv1D

    # Not LoRA's layers: peft gives an input the weight's type before dropout, and not after it.
    owners = [m for m in block.modules() if type(m).__module__.startswith("transformers.")]
    layers = [c for m in owners for c in m.children() if type(c) in (nn.Linear, Conv1D)]
    layers = [layer for layer in layers if layer.weight.requires_grad]
    if not layers:
        return
    weights, policy = {layer.weight for layer in layers}, MixedPrecisionPolicy(param_dtype=dtype)
    for entry in block._get_fsdp_state()._fsdp_param_group.fsdp_params:
        if entry.sharded_param in weights:
            # FSDP2 calls this before the first pass, with the policy of the whole block.
            entry.init_dtype_attrs = lambda _, own=entry.init_dtype_attrs: own(policy)

    def keep_gradients_in_fp32(*_: object) -> None:
        for layer in layers:
            layer.weight.grad_dtype = torch.float32
        hook.remove()

    # It runs after FSDP2's own hook, which puts the gathered weights in their layers.
    hook = block.register_forward_pre_hook(keep_gradients_in_fp32)
