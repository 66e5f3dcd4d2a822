"""The tasks, strategies and trackers that a user can name, and the class behind each name.

A class is imported only when it is used, so that `--help` stays quick.
"""

from typing import TYPE_CHECKING, Literal

TASKS = {
    "image-classification": "image_classification:ImageClassification",
    "dpo": "dpo:PreferenceTuning",
    "seq2seq": "seq2seq:SequenceToSequence",
    "sft": "sft:SupervisedFineTuning",
    "embedding": "embedding:Embedding",
    "multi-label": "multi_label:MultiLabel",
    "token-classification": "token_classification:TokenClassification",
    "regression": "regression:Regression",
    "classification": "classification:Classification",
    "causal-lm": "causal_lm:CausalLanguageModel",
    "masked-lm": "masked_lm:MaskedLanguageModel",
}
"""Under isotrain.workloads.text.tasks. Without --task, the first to recognise the data is used."""

STRATEGIES = {
    "ddp": "ddp:Replicated",
    "fsdp": "fsdp:FullySharded",
    "zero1": "zero:Zero1",
    "zero2": "zero:Zero2",
    "zero3": "zero:Zero3",
}
"""The modules are under isotrain.strategies."""

EXACT_STRATEGIES = {"ddp": "exact_ddp:ExactReplicated", "fsdp": "exact_fsdp:ExactSharded"}
"""The forms that --exact uses."""

TRACKERS = {"tensorboard": "tensorboard:TensorBoard"}
"""The modules are under isotrain.trackers."""

if TYPE_CHECKING:
    TaskName = str
    StrategyName = str
    TrackerName = str
else:
    TaskName = Literal[*TASKS]
    StrategyName = Literal[*STRATEGIES]
    TrackerName = Literal[*TRACKERS]
