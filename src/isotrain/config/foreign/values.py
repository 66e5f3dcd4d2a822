"""Values that other trainers take for an option that isotrain has too."""

import os
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from isotrain.config.foreign.advice import Advice, absent, count, drop, number, replace, word

_DTYPES = {
    "bfloat16 torch.bfloat16 bf16-mixed bf16-true": "bf16",
    "float32 torch.float32 32 32-true no": "fp32",
}
_HALF = "float16 torch.float16 half 16 16-mixed"
_SYNONYMS: Mapping[str, Mapping[str, str | tuple[str, str]]] = {
    "task": {
        "text-classification sequence-classification sentiment-analysis seq-cls": "classification",
        "single-label-classification": "classification",
        "multi-label-classification multilabel": "multi-label",
        "ner pos token-cls": "token-classification",
        "pt pretrain pretraining clm text-generation language-modeling": "causal-lm",
        "mlm fill-mask": "masked-lm",
        "summarization translation* text2text-generation seq-2-seq-lm": "seq2seq",
        "feature-extraction sentence-similarity": "embedding",
        "chat instruct instruction-tuning": "sft",
    },
    "optimizer": {
        "*adamw*[48]bit*": ("adamw", "Its state is in fp32; --strategy zero1 shards it."),
        "adamw-torch* adamw-hf adamw-apex-fused paged-adamw-32bit": "adamw",
        "adam": ("adamw", "With --weight-decay 0, it is Adam."),
    },
    "lr_scheduler": {
        "constant-with-warmup": ("constant", "It warms up if you give --warmup-steps."),
        "cosine-with-min-lr cosine-warmup-with-min-lr": (
            "cosine",
            "Give the floor as --min-learning-rate.",
        ),
        "polynomial": ("linear", "It is the same at the default power of 1."),
        "warmup-stable-decay": ("wsd", "Its decay is a straight line."),
    },
    "precision": {**_DTYPES, f"fp16 {_HALF}": ("bf16", "isotrain doesn't compute in fp16.")},
    "dtype": {**_DTYPES, _HALF: "fp16"},
    "quantize": {"4 4bit 4-bit int4 bnb qlora true": "nf4"},
    "device": {"gpu cuda:*": ("cuda", "Choose the GPUs with CUDA_VISIBLE_DEVICES.")},
    "overlong": {"raise": "error", "keep-start": "truncate"},
    "strategy": {
        "auto ddp-*": "ddp",
        "fsdp2 full-shard*": "fsdp",
        **{f"deepspeed-stage-{stage} zero-{stage}": f"zero{stage}" for stage in "123"},
        "deepspeed": "zero2",
    },
}


def translate_value(name: str, value: object) -> Advice | None:
    """Return None for a value that is isotrain's own, and for one that no trainer knows."""
    if name in _RULES:
        return _RULES[name](name, value)
    text = word(value).replace("_", "-")
    if name in ("precision", "dtype") and text == "auto":
        return drop("The default suits the device.")
    for patterns, own in _SYNONYMS.get(name, {}).items():
        if any(fnmatchcase(text, pattern) for pattern in patterns.split()):
            choice, note = (own, "") if isinstance(own, str) else own
            return replace(note, **{name: choice})
    return None


def _unlimited(name: str, value: Any) -> Advice | None:
    return drop("There is no limit by default.") if number(value) == -1 else None


def _epochs(name: str, value: Any) -> Advice | None:
    if not count(value) and (number(value) or 0) > 0:
        return replace("Epochs are whole. To stop inside one, count the steps.", max_steps=...)
    return None


def _warmup(name: str, value: Any) -> Advice | None:
    return replace(warmup_ratio=value) if 0 < (number(value) or 0) < 1 else None


def _interval(name: str, value: Any) -> Advice | None:
    is_share = 0 < (number(value) or 0) < 1
    return replace("It is a number of steps, not a share.", **{name: ...}) if is_share else None


def _workers(name: str, value: Any) -> Advice | None:
    is_all = word(value) in ("auto", "gpu", "-1")
    return replace("Give their number, one for each GPU.", workers=...) if is_all else None


def _lora_targets(name: str, value: Any) -> Advice | None:
    names = value if isinstance(value, list) else [value]
    if [word(each) for each in names] in (["all"], ["all-linear"]):
        return drop("By default, LoRA adapts all linear layers but the head.")
    return None


def _chat_template(name: str, value: Any) -> Advice | None:
    is_name = word(value).isidentifier() and not os.path.exists(str(value))  # noqa: PTH110
    if is_name and value not in ("chatml", "plain"):
        note = "The model's own template is used, unless --chat-template names a Jinja file."
        return absent(note) if word(value) in ("alpaca", "vicuna", "empty") else drop(note)
    return None


_RULES: Mapping[str, Callable[[str, Any], Advice | None]] = {
    "max_steps": _unlimited,
    "epochs": _epochs,
    "warmup_steps": _warmup,
    "eval_steps": _interval,
    "save_steps": _interval,
    "workers": _workers,
    "lora_targets": _lora_targets,
    "chat_template": _chat_template,
}
