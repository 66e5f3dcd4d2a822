"""The tasks, strategies and trackers that a user can name, and the class behind each name.

A class is imported only when it is used, so that `--help` stays quick.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator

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

TRACKERS = {
    "mlflow": "mlflow:MLflow",
    "tensorboard": "tensorboard:TensorBoard",
    "wandb": "wandb:WeightsAndBiases",
}
"""The modules are under isotrain.trackers."""

if TYPE_CHECKING:
    TaskName = str
    StrategyName = str
    TrackerName = str
else:
    TaskName = Literal[*TASKS]
    StrategyName = Literal[*STRATEGIES]
    TrackerName = Literal[*TRACKERS]


def _listed(value: object) -> object:
    """Take a name, several with commas between them, a list of those, or "none"."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    names = [name.strip().lower() for item in items for name in str(item).split(",")]
    if names == ["none"]:
        return None
    if unknown := [name for name in names if name not in TRACKERS]:
        raise ValueError(
            f"{unknown[0]!r} is not a tracker; name any of {', '.join(TRACKERS)}, or only none"
        )
    return tuple(dict.fromkeys(names)) or None


TrackerNames = Annotated[
    tuple[TrackerName, ...] | None,
    BeforeValidator(
        _listed, json_schema_input_type=str | list[TrackerName | Literal["none"]] | None
    ),
]
