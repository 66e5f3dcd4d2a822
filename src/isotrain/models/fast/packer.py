"""Run a transformers model on rows joined end to end, so that no time is spent on padding."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation

from isotrain.models.dropout import active_masks
from isotrain.models.fast.attention import packed_attention
from isotrain.models.fast.families import Family
from isotrain.models.fast.pack import DocumentPack, Pack
from isotrain.system.overrides import replaced

_IMPLEMENTATION = "isotrain_packed"


class Packer:
    """Patches one model instance to run on packed rows. Weights and their names don't change."""

    _pack: Pack
    """The latest forward pass's layout. Gradient checkpointing needs it again in the backward."""

    def __init__(self, model: Any, family: Family, undo: ExitStack) -> None:
        self._model, self._family = model, family
        self._per_token = not type(model).__name__.endswith("ForSequenceClassification")
        for module in model.modules():
            if type(module) is NewGELUActivation:
                # The same formula as one kernel, where transformers spells it out in eight.
                undo.enter_context(replaced(module, "forward", nn.GELU("tanh").forward))
        # The public setter refuses an implementation without a mask function, and ours needs none.
        undo.enter_context(replaced(model.config, "_attn_implementation", _IMPLEMENTATION))

        part = model.base_model.get_submodule
        self._last_layer: set[nn.Module] = set()
        if not self._per_token and family.first_token_from:
            name = family.first_token_from.format(last=model.config.num_hidden_layers - 1)
            undo.enter_context(part(name).register_forward_pre_hook(self._first_tokens))
            self._last_layer = set(part(re.sub(r"(\d+)\..*", r"\1", name)).modules())
        elif not self._per_token and family.padded_after:
            undo.enter_context(part(family.padded_after).register_forward_hook(self._padded))

    def logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Return an encoder's logits, or a bare one's states, shaped as the stock model's are."""
        logits: Tensor = self._run(self._model, batch)[0]
        return self._pack.padded(logits) if self._per_token else logits

    def logits_at(self, batch: Mapping[str, Any], tokens: Tensor) -> Tensor:
        """Return a masked language model's logits for some of the packed tokens only."""
        layer = self._model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, tokens)):
            logits: Tensor = self._run(self._model, batch).logits
        return logits.squeeze(0)

    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor:
        """Return a decoder's last hidden states, as (tokens, size)."""
        states: Tensor = self._run(self._model.base_model, batch, use_cache=False).last_hidden_state
        return states.squeeze(0)

    def _run(self, forward: Callable[..., Any], batch: Mapping[str, Any], **inputs: Any) -> Any:
        ids = batch["input_ids"]
        if "documents" in batch:
            self._pack = DocumentPack(batch["lengths"], ids.device, batch["documents"])
        else:
            self._pack = Pack(batch["lengths"], ids.device, batch.get("shared"))
        if self._model.training and (masks := active_masks()):
            masks.packed_keys = self._pack.packed(masks.keys(self._pack.width))
        inputs["position_ids"] = self._pack.positions()
        if self._family.positions_skip_padding:
            padding = self._model.config.pad_token_id
            positions = (ids != padding).cumsum(1) * (ids != padding) + padding
            inputs["position_ids"] = self._pack.packed(positions)
        for name in ("input_ids", "token_type_ids"):
            if name in batch:
                inputs[name] = self._pack.packed(batch[name])
        # Only pooling reads it. Without it, GPT-2 waits for the device to look for padding.
        inputs["attention_mask"] = batch["attention_mask"]
        # Attention is handed its layout, as a loss may run the model again before its backward.
        return forward(packer=self, pack=self._pack, **inputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _first_tokens(self, _module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        first = self._pack.first_tokens
        return tuple(states.squeeze(0).index_select(0, first)[:, None] for states in inputs)

    def _padded(self, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return self._pack.padded(output)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Its groups differ in every pass.
    def attend(self, module: nn.Module, *states: Tensor, **settings: Any) -> Tensor:
        return packed_attention(
            settings["pack"],
            states,
            causal=self._family.decoder,
            scaling=settings["scaling"],
            window=settings.get("sliding_window"),
            softcap=settings.get("softcap"),
            dropout=settings["dropout"],
            first_only=module in self._last_layer,
        )


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **settings: Any
) -> tuple[Tensor, None]:
    return settings.pop("packer").attend(module, query, key, value, **settings), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
