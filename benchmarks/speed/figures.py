"""Format measurements, and compare them with the arithmetic that the machine can do."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.speed.peers import encode
from benchmarks.speed.running import Measured


def spread(values: Sequence[float], form: str = ",.0f", unit: str = "") -> str:
    """Format the median, with the range in brackets."""
    median = f"{statistics.median(values):{form}}{unit}"
    return f"{median} ({min(values):{form}} to {max(values):{form}})" if values[1:] else median


def ratios(these: Sequence[Measured], those: Sequence[Measured], figure: str = "rate") -> str:
    pairs = zip(these, those, strict=True)
    return spread([getattr(a, figure) / getattr(b, figure) for a, b in pairs], ".2f", "x")


def forward_flops(options: dict[str, Any]) -> float:
    """FLOPs per real token: the layers' matrices, plus the output layer for tokens with a loss."""
    config = transformers.AutoConfig.from_pretrained(options["model"])
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(config)
    layers = [m for n, m in body.named_modules() if "pooler" not in n and hasattr(m, "weight")]
    matrices = [m.weight for m in layers if not isinstance(m, torch.nn.Embedding)]
    flops = 2.0 * sum(weight.numel() for weight in matrices if weight.ndim == 2)
    if options.get("task") in ("sft", "causal-lm"):
        examples, _ = encode(options, transformers.AutoTokenizer.from_pretrained(options["model"]))
        labels = [label for example in examples for label in example["labels"]]
        supervised = 1 - labels.count(-100) / len(labels)
        flops += 2 * config.vocab_size * config.hidden_size * supervised
    return flops


def matmul_rate(size: int, device: str, precision: str) -> float:
    """The machine's FLOP/s in the fastest of 20 products of square matrices."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix, times = torch.rand(size, size, dtype=dtype, device=device), []
    matrices = [matrix, matrix]
    if device == "cpu" and torch.backends.mkldnn.is_available():  # On some, it is twice as fast.
        matrices[1] = matrix.to_mkldnn()
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for multiply in [partial(torch.nn.functional.linear, each, each) for each in matrices] * 10:
        wait()
        started = time.perf_counter()
        multiply()
        wait()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
