"""Generate text for a batch of prompts. A prompt's output doesn't depend on the other prompts."""

import inspect
import random
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from isotrain.config.commands import Generation
from isotrain.models.experts import wants_router_logits
from isotrain.models.remote_code import model_code_of
from isotrain.strategies.lockstep import repeating_forward

# transformers counts a batch's padding in these settings.
_UPSET_BY_PADDING = (
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("min_length", "forced_bos_token_id", "guidance_scale"),
)


def stop_ids_of(config: GenerationConfig) -> list[int]:
    stop: Any = config.eos_token_id
    return [] if stop is None else [stop] if isinstance(stop, int) else list(stop)


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    settings: Generation,
) -> list[list[int]]:
    """Return each prompt's new tokens, ending just before the first stop token.

    The model's generation config applies, apart from its length and how it samples.
    """
    config, width = model.generation_config, max(map(len, prompts))
    continues = not model.config.is_encoder_decoder
    if continues and len(prompts) > 1 and not _takes_left_padding(model):
        pairs = zip(prompts, seeds, strict=True)
        return [generate(model, tokenizer, [prompt], [seed], settings)[0] for prompt, seed in pairs]
    stop_ids = stop_ids_of(config) or [tokenizer.eos_token_id]
    rows, side = [torch.tensor(prompt) for prompt in prompts], "left" if continues else "right"
    padded = partial(pad_sequence, batch_first=True, padding_side=side)
    input_ids = padded(rows, padding_value=stop_ids[0] if continues else tokenizer.pad_token_id)
    mask = padded([torch.ones_like(row) for row in rows])
    samplers = [_RowSampler(seeds, settings)] if settings.temperature else []
    # transformers would compute a mixture's balance loss at each token, and fail on a padded batch.
    routers = {"output_router_logits": False} if wants_router_logits(model.config) else {}
    with repeating_forward() as in_lockstep:
        output = model.generate(
            input_ids=input_ids.to(model.device),
            attention_mask=mask.to(model.device),
            logits_processor=LogitsProcessorList(samplers),
            tokenizer=tokenizer,  # For the config's stop strings.
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            do_sample=False,
            num_beams=1 if samplers else config.num_beams or 1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            # Training often leaves this off in a config, but remote code may have no cache at all.
            use_cache=not (model_code_of(model.config) and config.use_cache is False),
            synced_gpus=in_lockstep,
            **routers,
        )
    new_tokens = output[:, width if continues else 1 :].tolist()
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in new_tokens]


def _takes_left_padding(model: Any) -> bool:
    if any(getattr(model.generation_config, name, None) for name in _UPSET_BY_PADDING):
        return False
    taken = inspect.signature(model.forward).parameters.keys()
    return not model_code_of(model.config) or taken >= {"attention_mask", "position_ids"}


class _RowSampler(LogitsProcessor):
    """Samples each row's token with that row's own generator, then masks out all other tokens."""

    def __init__(self, seeds: Sequence[int], settings: Generation) -> None:
        self._generators = [random.Random(seed) for seed in seeds]
        self._temperature = settings.temperature
        self._limits = LogitsProcessorList()  # In the order in which transformers applies them.
        if settings.top_k:
            self._limits.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._limits.append(TopPLogitsWarper(settings.top_p))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logits = self._limits(input_ids, scores.double() / self._temperature)
        cumulative: Tensor = logits.softmax(-1).cumsum(-1)
        draws = cumulative.new_tensor([[generator.random()] for generator in self._generators])
        chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        chosen = chosen.clamp(max=scores.shape[-1] - 1)
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)
