"""Compare isotrain with its peers (Trainer, SFTTrainer and pipeline), both default and tuned."""

import json
import statistics
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.speed.running import Measured, alternate, ratios, run, spread
from benchmarks.speed.works import MINILM, WORKS, Work, banking

_BATCH_SIZES = (16, 32, 64, 128, 256)
_LARGER_PASSES = {"options": {"min_micro_batches": 1, "micro_batch_tokens": 32768}}
# The filter makes Trainer wait for the GPU in every pass.
_GPU_TUNING = {"cudnn_attention": False, "arguments": {"logging_nan_inf_filter": False}}


@dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    device: str
    rounds: int
    steps_only: bool = False
    random_weights: bool = False

    @property
    def works(self) -> dict[str, Work]:
        return WORKS[self.device]

    def request(self, work: Work, steps: int | None = None) -> dict[str, Any]:
        steps = steps or work.steps
        options = work.write(self.data, self.scratch / f"{steps}.jsonl", steps)
        return options | {
            "model": self.model(work),
            "device": self.device,
            "steps_only": self.steps_only,
        }

    def model(self, work: Work) -> str:
        """Download the work's model, or save one of the same shape with random weights."""
        import torch
        import transformers
        from huggingface_hub import snapshot_download

        if not self.random_weights:
            snapshot_download(work.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            return work.model
        if not (folder := self.scratch / work.model).exists():
            kind = "AutoModel" if work.task == "classification" else "AutoModelForCausalLM"
            config = transformers.AutoConfig.from_pretrained(work.model)
            with torch.device(self.device):
                getattr(transformers, kind).from_config(config).save_pretrained(folder)
            torch.cuda.empty_cache()
            transformers.AutoTokenizer.from_pretrained(work.model).save_pretrained(folder)
        return str(folder)

    @property
    def process_counts(self) -> list[int]:
        import torch

        return [1, 2] if self.device == "cpu" or torch.cuda.device_count() > 1 else [1]


def training(bench: Bench, name: str) -> None:
    work = bench.works[name]
    print(f"\n### {work.title}, batch {work.batch}\n")
    processes, tuned = _sweep(bench, work)
    request = bench.request(work)
    print(f"\nEach round times {work.steps} step(s), after {work.warm_up} to warm up.")
    contenders = {
        "isotrain": partial(run, "ours", request, [{}]),
        "Default Trainer": partial(run, "peers", request, [{}]),
        "Tuned Trainer": partial(run, "peers", request, [tuned], processes=processes),
    }
    if bench.device == "cuda":
        contenders["isotrain, larger passes"] = partial(run, "ours", request, [_LARGER_PASSES])
    if work.task == "sft":
        contenders["SFTTrainer"] = partial(run, "peers", request, [{"trl": {}}])
    results = alternate(contenders, bench.rounds)
    epochs = [m.steps[: work.steps] for own in results.values() for m in own]
    totals = {sum(step["tokens"] for step in epoch) for epoch in epochs}
    assert max(totals) <= 1.01 * min(totals), f"the trainers' token counts differ: {totals}"
    _print_table(results, 3 * _forward_flops(work, request), bench)


def prediction(bench: Bench) -> None:
    import transformers

    print("\n### Classifying Banking77's test rows with MiniLM-L6\n")
    rows, model = banking(bench.data, "test.csv"), bench.scratch / "classifier"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        bench.model(bench.works["banking"]), num_labels=77
    )
    for part in (tokenizer, classifier):
        part.save_pretrained(model)
    (bench.scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    request = {
        "model": str(model),
        "data": str(bench.scratch / "rows.jsonl"),
        "device": bench.device,
        "steps_only": bench.steps_only,
    }
    request["tokens"] = sum(map(len, tokenizer([row["text"] for row in rows])["input_ids"]))
    trials = [{"batch_size": size} for size in _BATCH_SIZES]
    swept = dict(zip(_BATCH_SIZES, (m.rate for m in run("peers", request, trials)), strict=True))
    print("Sweep, tokens per second:", ", ".join(f"batch {n}: {r:,.0f}" for n, r in swept.items()))
    best = {"batch_size": max(swept, key=swept.__getitem__)}
    contenders = {
        "isotrain": partial(run, "ours", request, [{}]),
        "Default pipeline": partial(run, "peers", request, [{}]),
        "pipeline, sorted": partial(run, "peers", request, [best]),
    }
    results = alternate(contenders, bench.rounds)
    _print_table(results, _forward_flops(bench.works["banking"], request), bench)


def _sweep(bench: Bench, work: Work) -> tuple[int, dict[str, Any]]:
    """Return the number of processes and the settings with which Trainer is fastest.

    Try every setting in one process, and then the best two in two processes. For SFT, also try
    the best setting with TRL's SFTTrainer. On a GPU, also try it with cuDNN's attention, and with
    loader processes.
    """
    request, rates = bench.request(work, work.sweep_steps), []

    def measure(processes: int, trials: list[dict[str, Any]]) -> None:
        measured = run("peers", request, trials, processes=processes, saves=False)
        rates.extend((m.rate, processes, trial) for m, trial in zip(measured, trials, strict=True))
        rates.sort(key=lambda entry: -entry[0])

    samplers = ["random"] if work.task == "causal-lm" else ["batch_rebalance", "group_by_length"]
    base = _GPU_TUNING if bench.device == "cuda" else {}
    measure(1, [base | {"sampling": s, "passes": n} for s in samplers for n in work.micro_batches])
    if bench.device == "cuda":
        best = rates[0][2]
        reading = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
        loaders = {"arguments": best["arguments"] | reading}
        measure(1, [best | {"cudnn_attention": True}, best | loaders])
    if 2 in bench.process_counts:
        measure(2, [trial for _, _, trial in rates if trial["passes"] > 1][:2])
    if work.task == "sft":
        _, processes, best = rates[0]
        measure(processes, [best | {"trl": {"activation_checkpointing": False}}])
    print("Sweep, fastest first. `passes` is the forward passes in a step, over all processes:")
    for rate, processes, trial in rates:
        print(f"- {rate:,.0f} tokens per second: {processes} process(es), {json.dumps(trial)}")
    return rates[0][1:]


def _print_table(results: dict[str, list[Measured]], flops_per_token: float, bench: Bench) -> None:
    print(
        "\n| Program | Tokens per second | isotrain's lead | Total seconds | Peak MiB "
        "| Share of matmul rate |"
    )
    print("|---|---|---|---|---|---|")
    for name, own in results.items():
        rates = [measured.rate for measured in own]
        cells = [
            name,
            spread(rates),
            "" if name == "isotrain" else ratios(results["isotrain"], own),
            "" if bench.steps_only else spread([measured.seconds for measured in own]),
            spread([measured.peak_mib for measured in own]),
            f"{statistics.median(rates) * flops_per_token / matmul_rate(bench.device):.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _forward_flops(work: Work, request: dict[str, Any]) -> float:
    """FLOPs per real token: the layers' matrices, plus the output layer for tokens with a loss."""
    import torch
    import transformers

    from benchmarks.speed.peers import encode

    config = transformers.AutoConfig.from_pretrained(work.model)
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(config)
    layers = [m for n, m in body.named_modules() if "pooler" not in n and hasattr(m, "weight")]
    matrices = [m.weight for m in layers if not isinstance(m, torch.nn.Embedding)]
    flops = 2.0 * sum(weight.numel() for weight in matrices if weight.ndim == 2)
    if work.task != "classification":
        examples, _ = encode(request, transformers.AutoTokenizer.from_pretrained(work.model))
        labels = [label for example in examples for label in example["labels"]]
        supervised = 1 - labels.count(-100) / len(labels)
        flops += 2 * config.vocab_size * config.hidden_size * supervised
    return flops


@cache
def matmul_rate(device: str) -> float:
    """The machine's FLOP/s in the fastest of 20 products of large square matrices."""
    import torch

    from isotrain.models.fast.products import product

    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    matrix, times = torch.rand(size, size, dtype=dtype, device=device), []
    for multiply in (torch.mm, product) * 10:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
