"""Generate text for a batch of prompts. A prompt's output doesn't depend on the other prompts."""

import random
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from isotrain.config.commands import Generation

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
    if len(prompts) > 1 and any(getattr(config, name, None) for name in _UPSET_BY_PADDING):
        rows = zip(prompts, seeds, strict=True)
        return [generate(model, tokenizer, [prompt], [seed], settings)[0] for prompt, seed in rows]
    stop_ids = stop_ids_of(config) or [tokenizer.eos_token_id]
    input_ids = torch.tensor([[stop_ids[0]] * (width - len(p)) + list(p) for p in prompts])
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    samplers = [_RowSampler(seeds, settings)] if settings.temperature else []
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
        use_cache=True,
    )
    new_tokens = output[:, width:].tolist()
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in new_tokens]


class _RowSampler(LogitsProcessor):
    """Samples each row's token with that row's own generator, then masks out all other tokens."""

    def __init__(self, seeds: Sequence[int], settings: Generation) -> None:
        self._generators = [random.Random(seed) for seed in seeds]
        self._temperature = settings.temperature
        self._top_p = TopPLogitsWarper(settings.top_p) if settings.top_p < 1 else None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logits = scores.double() / self._temperature
        if self._top_p is not None:
            logits = self._top_p(input_ids, logits)
        cumulative: Tensor = logits.softmax(-1).cumsum(-1)
        draws = cumulative.new_tensor([[generator.random()] for generator in self._generators])
        chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        chosen = chosen.clamp(max=scores.shape[-1] - 1)
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)
