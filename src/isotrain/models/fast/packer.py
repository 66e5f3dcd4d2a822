"""Run a transformers model on rows joined end to end, so that no time is spent on padding."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation

from isotrain.models.fast.attention import packed_attention
from isotrain.models.fast.dropout import dropout_factors
from isotrain.models.fast.families import Family
from isotrain.models.fast.pack import Pack

_IMPLEMENTATION = "isotrain_packed"


class Packer:
    """Patches one model instance to run on packed rows. Weights and their names don't change."""

    _pack: Pack
    """The latest forward pass's layout. Gradient checkpointing needs it again in the backward."""

    @staticmethod
    def suits(model: Any) -> bool:
        # These kinds of rotary embedding change with the longest row in the batch.
        rotary = str(getattr(model.config.get_text_config(), "rope_parameters", None))
        return "dynamic" not in rotary and "longrope" not in rotary

    def __init__(self, model: Any, family: Family) -> None:
        self._model, self._family = model, family
        self._per_token = not type(model).__name__.endswith("ForSequenceClassification")
        self._calls: Counter[int] | None = None
        self._places: dict[nn.Module, int] = {}
        for place, module in enumerate(model.modules()):
            self._places[module] = place
            if type(module) is nn.Dropout:
                module.forward = partial(self._dropout, module)  # type: ignore[method-assign]
            elif type(module) is NewGELUActivation:
                # The same formula as one kernel, where transformers spells it out in eight.
                module.forward = nn.GELU("tanh").forward  # type: ignore[method-assign]
        # The public setter refuses an implementation without a mask function, and ours needs none.
        model.config._attn_implementation = _IMPLEMENTATION

        if not self._per_token and family.first_token_from:
            name = family.first_token_from.format(last=model.config.num_hidden_layers - 1)
            model.base_model.get_submodule(name).register_forward_pre_hook(self._first_tokens)
        elif not self._per_token and family.padded_after:
            model.base_model.get_submodule(family.padded_after).register_forward_hook(self._padded)

    def logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Return an encoder's logits, in the shape that the unpatched model returns."""
        logits: Tensor = self._run(
            self._model, batch, attention_mask=batch["attention_mask"]
        ).logits
        return self._pack.padded(logits) if self._per_token else logits

    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor:
        """Return a decoder's last hidden states, as (tokens, size)."""
        states: Tensor = self._run(self._model.base_model, batch, use_cache=False).last_hidden_state
        return states.squeeze(0)

    def _run(self, forward: Callable[..., Any], batch: Mapping[str, Any], **inputs: Any) -> Any:
        ids = batch["input_ids"]
        # Only training uses dropout, so only its batches carry the micro-batches' seeds.
        micro_batches = batch["micro_batches"] if self._model.training else [(len(ids), 0)]
        self._pack = Pack(batch["attention_mask"], micro_batches)
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        if self._family.positions_skip_padding:
            padding = self._model.config.pad_token_id
            positions = (ids != padding).cumsum(1) * (ids != padding) + padding
        for name in ("input_ids", "token_type_ids"):
            if name in batch:
                inputs[name] = self._pack.packed(batch[name])
        self._calls = Counter()
        try:
            return forward(position_ids=self._pack.packed(positions), packer=self, **inputs)
        finally:
            self._calls = None

    def _place(self, module: nn.Module) -> tuple[int, int]:
        """Return the key of a dropout mask: the module's index, and which call of it this is.

        Only a head calls a module twice, and gradient checkpointing never recomputes a head.
        """
        place = self._places[module]
        if self._calls is None:
            return place, 1
        self._calls[place] += 1
        return place, self._calls[place]

    def _dropout(self, module: nn.Dropout, values: Tensor) -> Tensor:
        if not module.training or not module.p:
            return values
        pack, width = self._pack, values.shape[-1]
        per_token = values.numel() == pack.tokens * width
        assert per_token or values.numel() == pack.rows * width, values.shape
        sizes = [
            (segment.tokens if per_token else segment.rows) * width for segment in pack.segments
        ]
        seeds = [segment.seed for segment in pack.segments]
        factors = dropout_factors(module.p, self._place(module), seeds, sizes, values)
        return (values * factors).to(values.dtype)

    def _first_tokens(self, _module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        first = self._pack.first_tokens
        return tuple(states.squeeze(0).index_select(0, first)[:, None] for states in inputs)

    def _padded(self, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return self._pack.padded(output)

    def attend(self, module: Any, *states: Tensor, **settings: Any) -> Tensor:
        return packed_attention(
            self._pack,
            states,
            causal=self._family.decoder,
            scaling=settings["scaling"],
            window=settings.get("sliding_window"),
            softcap=settings.get("softcap"),
            dropout=settings["dropout"],
            place=self._place(module),
        )


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **settings: Any
) -> tuple[Tensor, None]:
    return settings.pop("packer").attend(module, query, key, value, **settings), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
