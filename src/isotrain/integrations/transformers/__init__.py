"""`Trainer` and `Seq2SeqTrainer`, adapted to train the same model on any number of workers.

Every other public name is transformers' own, so a whole import line can be pointed here.
"""

from typing import Any

import transformers
from transformers import Seq2SeqTrainingArguments, TrainingArguments

from isotrain.integrations.transformers.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(transformers, name)
