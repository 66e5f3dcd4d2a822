"""The options of other trainers that take more than a new name."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.config.foreign.advice import (
    OFF,
    Advice,
    Rule,
    Settings,
    absent,
    count,
    drop,
    first,
    is_on,
    number,
    replace,
    word,
)

PER_DEVICE = "per_device_train_batch_size per_gpu_train_batch_size micro_batch_size"
ACCUMULATION = "gradient_accumulation_steps accumulate_grad_batches"
BATCH = "batch_size train_batch_size"
WORKERS = "nproc_per_node num_processes num_gpus ray_num_workers world_size devices"
BY_TOKENS = "Rows are batched by their tokens, which --micro-batch-tokens limits."
_HALF = ("bf16", "bfloat16", "pure_bf16", "fp16", "float16")
_DTYPE = ("dtype", "torch_dtype")


def beside_others(name: str, value: Any, settings: Settings) -> Advice | None:
    """For an option whose plain new name would change the recipe, given the other settings."""
    if name == "num_train_epochs" and count(settings.get("max_steps")):
        return drop("Trainer ignores it beside max_steps. isotrain would stop at the earlier end.")
    if name in _DTYPE and any(is_on(settings.get(its)) for its in _HALF):
        return drop("The switch for bf16 or fp16 decides the precision.")
    no_lora = word(settings.get("finetuning_type")) in ("full", "freeze")
    if name == "lora_r" and (no_lora or not is_on(settings.get("use_peft", True))):
        return drop("LoRA is off, and --lora-rank would turn it on. Leave out all of its options.")
    warms_up = any(is_on(settings.get(its)) for its in ("warmup_steps", "warmup_ratio"))
    if name == "lr_scheduler_type" and word(value) == "constant" and warms_up:
        note = "Trainer ignores a warm-up with this schedule, and isotrain doesn't. Leave that out."
        return replace(note, lr_scheduler="constant")
    return None


def batch_size(_: Any, settings: Settings) -> Advice:
    rows, passes = first(settings, *PER_DEVICE.split()), first(settings, *ACCUMULATION.split())
    batch = first(settings, *BATCH.split())
    if batch is not None and (rows is not None or passes is None):
        note = "It counts the rows of a step on all workers together."
        return Advice("replace", note, {"global_batch_size": batch}, BY_TOKENS)
    rows = batch if rows is None else rows  # It is what the steps accumulate.
    # Axolotl, whose configs have base_model, defaults to 1 row, and Trainer to 8.
    factors = count(rows or (1 if "base_model" in settings else 8)), count(passes or 1)
    given = first(settings, "workers", *WORKERS.split()) or os.environ.get("WORLD_SIZE")
    workers = count(word(given).rpartition(":")[2])
    if factors[0] is None or factors[1] is None:
        note = "It is the rows a device x the accumulated steps x the workers."
        return Advice("replace", note, {"global_batch_size": ...}, BY_TOKENS)
    total = factors[0] * factors[1] * (workers or 1)
    note = (
        f"That is {factors[0]} a device{'' if rows else ' (the default)'} x {factors[1]} "
        f"accumulated x {workers or 1} worker{'s' * ((workers or 1) > 1)} = {total}."
    )
    if workers is None:
        note += " If the recipe was for several devices, multiply by their number."
    return Advice("replace", note, {"global_batch_size": total}, BY_TOKENS)


def num_workers(value: Any, _: Settings) -> Advice:
    note = "That is Ray's meaning. If it counts a DataLoader's processes, leave it out."
    return replace(note, workers=count(value) or ...) if is_on(value) else OFF


def switch(**options: object) -> Rule:
    return lambda value, _: replace(**options) if is_on(value) else OFF


def always(note: str) -> Rule:
    """For a switch that isotrain has always on."""
    return lambda value, _: drop(note) if is_on(value) else absent(note)


def own_model(name: str, otherwise: str) -> Rule:
    """For an option that exists only when the model is the user's own."""
    return lambda value, _: Advice("replace", "", {name: value}, otherwise)


def bf16(value: Any, settings: Settings) -> Advice:
    if word(value) == "auto":
        return drop("bf16 is the default on a GPU that has it.")
    if is_on(value):
        return replace(precision="bf16")
    others = any(is_on(settings.get(name)) for name in (*_HALF, *_DTYPE, "tf32"))
    return OFF if others else replace("On a GPU, the default is bf16.", precision="fp32")


def tf32(value: Any, settings: Settings) -> Advice:
    if is_on(value) and any(is_on(settings.get(name)) for name in _HALF):
        return drop("tf32 has no effect in bf16.")
    return replace(precision="tf32") if is_on(value) else OFF


def betas(_: Any, settings: Settings) -> Advice:
    pair = settings.get("adam_beta1", 0.9), settings.get("adam_beta2", 0.999)
    return replace(adam_betas=",".join(map(word, pair)))


def floor_ratio(value: Any, settings: Settings) -> Advice:
    ratio, peak = number(value), number(first(settings, "learning_rate", "lr"))
    if not ratio or not peak:
        return replace("It is a rate, not a ratio.", min_learning_rate=...) if ratio else OFF
    return replace(f"That is {ratio:g} x {peak:g}.", min_learning_rate=float(f"{ratio * peak:g}"))


def scheduler_settings(value: Any, settings: Settings) -> Advice:
    given = _mapping(value)
    names = {"min_lr": "min_learning_rate", "lr_end": "min_learning_rate"}
    names |= {"num_decay_steps": "decay_steps"}
    options = {names[name]: its for name, its in given.items() if name in names}
    for name in given.keys() & {"min_lr_rate", "min_lr_ratio"}:
        options |= floor_ratio(given[name], settings).options
    note = "A schedule has no settings but its warm-up, --min-learning-rate and --decay-steps."
    if options:
        return replace(note * (len(given) > len(options)), **options)
    return absent(note) if is_on(value) else OFF


def deepspeed(value: Any, _: Settings) -> Advice:
    if not is_on(value):
        return OFF
    config = _mapping(value)
    with suppress(OSError, ValueError):
        if isinstance(value, str | os.PathLike) and Path(value).is_file():
            config = _mapping(Path(value).read_text(encoding="utf-8"))
    stage = word(_mapping(config.get("zero_optimization")).get("stage"))
    if not stage and (named := re.search(r"(?:zero|stage|z)[_-]?([0-3])", word(value))):
        stage = named[1]
    note = "There is no DeepSpeed config file, and no offloading."
    if stage not in ("0", "1", "2", "3"):
        return replace(f"Or zero1 or zero3, as its stage is. {note}", strategy="zero2")
    return replace(note, strategy="ddp" if stage == "0" else f"zero{stage}")


def lora(value: Any, settings: Settings) -> Advice:
    """For `adapter: qlora`, `finetuning_type: lora` and `use_peft: true`."""
    kind = word(value)
    if not is_on(value) or kind == "full":
        return drop("Without --lora-rank, all weights are trained.")
    if kind == "freeze":
        return replace("Name the modules to leave untrained.", freeze=...)
    if kind not in ("lora", "qlora", "true"):
        return absent("The only adapters are LoRA's, with --lora-rank.")
    options: dict[str, object] = {"quantize": "nf4"} if kind == "qlora" else {}
    if first(settings, "lora_r", "lora_rank") is None:
        options["lora_rank"] = 8 if "finetuning_type" in settings else 16  # Their defaults.
    return replace(**options) if options else drop("--lora-rank alone turns LoRA on.")


def held_out(value: Any, _: Settings) -> Advice:
    if not is_on(value):
        return OFF
    if count(value):
        return replace("It is a share of the rows, such as 0.1, not a count.", eval_fraction=...)
    return replace(eval_fraction=value)


def held_out_percent(value: Any, _: Settings) -> Advice:
    return replace(eval_fraction=share / 100) if (share := number(value)) else OFF


def best_model(value: Any, settings: Settings) -> Advice:
    if first(settings, "metric_for_best_model", "best_metric"):
        return drop("--best-metric alone exports the best weights.")
    return replace(best_metric="loss") if is_on(value) else OFF


def best_metric(value: Any, _: Settings) -> Advice:
    return replace(best_metric=word(value).removeprefix("eval_"))


def loss_type(value: Any, _: Settings) -> Advice:
    names = value if isinstance(value, list) else [value]
    note = "sft uses cross-entropy, and dpo the sigmoid loss."
    usual = all(word(name) in ("sigmoid", "nll", "chunked_nll") for name in names)
    return drop(note) if usual else absent(note)


def sampling(value: Any, settings: Settings) -> Advice:
    if not is_on(value):
        return drop("The likeliest token is taken unless you give --temperature.")
    if is_on(settings.get("temperature")):
        return drop("--temperature alone turns sampling on.")
    return replace(temperature=1.0)


def generated_scores(value: Any, _: Settings) -> Advice:
    elsewhere = "`isotrain evaluate --generate` scores a model's own answers."
    return Advice("replace", "", {"generate": True}, elsewhere) if is_on(value) else OFF


def trackers(value: Any, settings: Settings) -> Advice:
    """For Axolotl's `use_wandb` and `wandb_project`. Their values may be keys, and aren't shown."""
    if not is_on(value):
        return OFF
    used = {part for name, its in settings.items() if is_on(its) for part in name.split("_")}
    names = [name for name in ("mlflow", "tensorboard", "wandb") if name in used]
    note = "A tracker reads its own variables, such as WANDB_PROJECT and MLFLOW_TRACKING_URI."
    return replace(note * (names != ["tensorboard"]), report_to=",".join(names))


def datasets(data: str, split: str) -> Rule:
    """For Axolotl's and TRL's lists of datasets, and LLaMA-Factory's names of datasets."""

    def rule(value: Any, settings: Settings) -> Advice:
        if not is_on(value):
            return OFF
        if isinstance(value, str) and ("stage" in settings or not re.search(r"[/.]", value)):
            note = "Give a file or a hub dataset. The names in dataset_info.json aren't read."
            return replace(note, **{data: ...})
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, dict) and "path" in entry for entry in entries[:100]):
            return replace(**{data: value})
        paths = [entry.get("data_files") or entry["path"] for entry in entries[:100]]
        note = "The format is recognised from the columns."
        if len(paths) > 1:
            if all(isinstance(path, str) and re.search(r"\.[a-z]+$", path) for path in paths):
                return replace(note, **{data: paths})
            several = "--mix PATH=WEIGHT" if data == "train_data" else "--eval-data NAME=PATH"
            return replace(f"For several datasets, repeat {several}. {note}", **{data: ...})
        entry = entries[0]
        if entry.get("data_files") and "/" in word(entry["path"]):  # Some files of a repository.
            return replace(f"Give the dataset, or the URL of its files. {note}", **{data: ...})
        options = {data: paths[0], "dataset_config": entry.get("name"), split: entry.get("split")}
        if word(entry.get("type")) == "completion":
            options |= {"task": "causal-lm", "text_column": entry.get("field")}
        return replace(note, **{name: its for name, its in options.items() if its})

    return rule


def _mapping(value: object) -> Mapping[str, Any]:
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}
