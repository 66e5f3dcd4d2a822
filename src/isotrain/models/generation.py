"""Generate for a batch of prompts, each as if it were alone."""

import random
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from isotrain.config.commands import Generation


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    stop_ids: list[int],
    settings: Generation,
) -> list[list[int]]:
    """Each prompt's new tokens, up to but without the first stop token."""
    width = max(map(len, prompts))
    input_ids = torch.tensor([[stop_ids[0]] * (width - len(p)) + list(p) for p in prompts])
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    # A model's own settings may sample, or penalise repeats of tokens that are only padding.
    model.generation_config = GenerationConfig(
        max_new_tokens=settings.max_new_tokens,
        do_sample=False,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
    )
    samplers = [_RowSampler(seeds, settings)] if settings.temperature else []
    output = model.generate(
        input_ids=input_ids.to(model.device),
        attention_mask=mask.to(model.device),
        logits_processor=LogitsProcessorList(samplers),
    )
    rows = output[:, width:].tolist()
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in rows]


class _RowSampler(LogitsProcessor):
    """Samples with a generator for each row, and leaves greedy search only that token to take."""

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
