"""The recipe: every setting that affects the result. None lets isotrain choose the value."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from isotrain.config.options import Options, PathText, flag, option
from isotrain.config.registry import TaskName
from isotrain.config.sources import named_sources, parse_eval_data, parse_mix, short_names

Precision = Literal["fp32", "tf32", "bf16"]


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _split_pair(value: object) -> object:
    pair = _split_commas(value)
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError("give two numbers, such as 0.9,0.95")
    return pair


Names = Annotated[list[str], BeforeValidator(_split_commas)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[tuple[Beta, Beta], BeforeValidator(_split_pair)]
Weights = Annotated[dict[str, float], BeforeValidator(parse_mix)]


class Columns(Options):
    """Columns (inferred when unambiguous)"""

    text_column: str | None = option(None, "The text, or a row's words for token classification.")
    text_pair_column: str | None = option(None, "The second text of a sentence pair.")
    label_column: str | None = option(
        None, "The class, number or tags to learn. For multi-label, also 0/1 columns: a,b,c."
    )
    prompt_column: str | None = option(None, "The prompt, or a list of chat messages.")
    completion_column: str | None = option(None, "The answer to the prompt.")
    chosen_column: str | None = option(None, "For dpo: the better answer.")
    rejected_column: str | None = option(None, "For dpo: the worse answer.")
    source_column: str | None = option(None, "For seq2seq: the text that the model reads.")
    target_column: str | None = option(None, "For seq2seq: the text that the model writes.")
    query_column: str | None = option(None, "For embedding: the query.")
    positive_column: str | None = option(None, "For embedding: a passage that matches the query.")
    negative_column: str | None = option(None, "For embedding: passages that don't match it.")
    image_column: str | None = option(None, "The image, or the path of its file.")

    def named_columns(self) -> dict[str, str]:
        """The columns that were given, by role: "text", "text_pair", "label" and so on."""
        names = {field: getattr(self, field) for field in Columns.model_fields}
        return {f.removesuffix("_column"): name for f, name in names.items() if name is not None}


class Encoding(Options):
    """Task and length"""

    task: TaskName | None = option(None, "The model's task. Inferred when unambiguous.")
    max_length: int | None = option(
        None, "Most tokens in a row; for causal-lm, the block size. Default: by task.", ge=2
    )
    overlong: Literal["error", "drop", "truncate"] | None = option(
        None, "What to do with a row longer than --max-length. Default: truncate, and say so."
    )
    chat_template: PathText | None = option(
        None,
        "A chat template to replace the model's: a Jinja file or text, chatml or plain.",
        tasks=["sft", "dpo"],
    )


class UnseenLabels(Options):
    """Evaluation"""

    unseen_labels: Literal["error", "wrong"] = option(
        "error",
        "What to do with an evaluation row whose label the model lacks. wrong counts it as wrong.",
        tasks=["classification", "image-classification", "multi-label", "token-classification"],
        exclude_if=lambda choice: choice == "error",  # A run without it keeps its fingerprint.
    )


class Batching(Options):
    """Batching"""

    micro_batch_tokens: int | None = option(
        None, "Most tokens in one forward pass. Default: by the device's free memory.", ge=1
    )
    precision: Precision | None = option(
        None, "Floating-point precision. Default: bf16 on a GPU that has it, otherwise fp32."
    )


class ModelChoice(Options):
    """Model"""

    model: PathText = option(..., "A model's name or folder, a run, a checkpoint or an adapter.")
    revision: str | None = option(None, "Branch, tag or commit of the model on the hub.")
    tokenizer: PathText | None = option(None, "A tokenizer to use in place of the model's own.")
    add_tokens: Names | None = option(
        None,
        "Tokens to add to the vocabulary and learn, separated by commas.",
        exclude_if=lambda tokens: not tokens,  # A run without it keeps its fingerprint.
    )
    from_scratch: bool = option(False, "Use only the model's config, and start from new weights.")
    freeze: Names | None = option(
        None, "Modules or weights to leave untrained, separated by commas. * matches anything."
    )
    lora_rank: int | None = option(None, "Train LoRA adapters of this rank.", ge=1)
    lora_alpha: float | None = option(None, "LoRA's scale. Default: twice the rank.", gt=0)
    lora_dropout: float = option(0.0, "Dropout on the adapters' input.", ge=0, lt=1)
    lora_targets: Names | None = option(
        None, "Modules to adapt, separated by commas. Default: all linear layers but the head."
    )
    quantize: Literal["nf4"] | None = option(
        None,
        "With LoRA, hold the frozen linear layers in 4 bits (QLoRA).",
        exclude_if=lambda kind: kind is None,  # A run without it keeps its fingerprint.
    )

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "quantize"):
            if self.lora_rank is None and getattr(self, name):
                raise ValueError(f"{flag(name)} has no effect without LoRA; add --lora-rank")
        if self.lora_rank and self.from_scratch:
            raise ValueError("LoRA adapts trained weights; drop --lora-rank or --from-scratch")
        return self


class TrainingData(Options):
    """Data"""

    train_data: Any = option(None, "A file, folder, glob, URL, hub dataset or prepared corpus.")
    mix: Weights | None = option(
        None,
        "PATH=WEIGHT: one of several sources to train on, in place of --train-data. Repeat it.",
        repeatable=True,
        exclude_if=lambda mix: mix is None,  # A run without it keeps its fingerprint.
    )
    eval_data: Annotated[Any, BeforeValidator(parse_eval_data)] = option(
        None,
        "Data to evaluate on, like --train-data. For several sources, repeat it as NAME=PATH.",
        repeatable=True,
    )
    eval_fraction: float | None = option(
        None, "Hold out this share of the training rows to evaluate on.", gt=0, lt=1
    )
    train_split: str | None = option(None, "Split of a dataset to train on. Default: train.")
    eval_split: str | None = option(None, "Split to evaluate on, of --eval-data or --train-data.")
    document_attention: bool = option(
        False,
        "For causal-lm: keep attention inside each document of a block.",
        tasks=["causal-lm"],
    )
    class_weights: Literal["none", "balanced"] = option(
        "none",
        "balanced makes every class count equally in the training loss.",
        tasks=["classification", "image-classification"],
    )
    augmentation: Literal["crop-flip", "crop", "none"] = option(
        "crop-flip",
        "How each training image is varied. Use crop if a mirror image is another class.",
        tasks=["image-classification"],
    )
    threshold_fraction: float | None = option(
        None,
        "For multi-label: share of training rows held out to choose thresholds. Default: by size.",
        tasks=["multi-label"],
        ge=0,
        lt=1,
    )

    @model_validator(mode="after")
    def _check_evaluation_source(self) -> Self:
        if self.eval_fraction and (self.eval_data is not None or self.eval_split):
            raise ValueError("give --eval-fraction or separate evaluation data, not both")
        return self

    @property
    def evaluates(self) -> bool:
        return self.eval_data is not None or bool(self.eval_fraction or self.eval_split)

    @property
    def training_sources(self) -> dict[str, object]:
        """Each source by its name. That of --train-data has the name "", which is never shown."""
        if self.mix is None:
            return {"": self.train_data}
        return {name: location for location, name in short_names([*self.mix]).items()}

    @property
    def evaluation_sources(self) -> dict[str, object]:
        """Like `training_sources`. Rows that --eval-fraction holds out are not among them."""
        if self.eval_data is None:
            return self.training_sources if self.eval_split else {}
        return named_sources(self.eval_data) or {"": self.eval_data}


class Optimization(Options):
    """Optimisation"""

    global_batch_size: int | None = option(
        None, "Rows in a step, over all workers together. Default: by task.", ge=1
    )
    min_micro_batches: int | None = option(
        None,
        "Fewest micro-batches in a step, if the cut is fixed. Default: 4, or 2 for an --exact "
        "step of under 1,024 tokens.",
        ge=1,
    )
    epochs: int | None = option(None, "Passes over the data. Default: by task and size.", ge=1)
    max_steps: int | None = option(
        None, "Stop after this many steps, or after --epochs if that comes first.", ge=1
    )
    max_tokens: int | None = option(
        None, "Stop at the step that reaches this many tokens, such as 2e9 or 2B.", ge=1
    )
    seed: int = option(0, "Seed for row order, dropout, new weights and the held-out split.", ge=0)
    optimizer: Literal["adamw", "sgd"] = option("adamw", "The optimiser.")
    adam_betas: Betas = option((0.9, 0.999), "AdamW's two decay rates, separated by a comma.")
    adam_epsilon: float = option(1e-8, "What AdamW adds to its denominator.", gt=0)
    learning_rate: float | None = option(
        None, "Peak learning rate. Default: by task and model.", ge=0
    )
    min_learning_rate: float = option(0.0, "The learning rate that the decay ends at.", ge=0)
    lr_scheduler: Literal["linear", "cosine", "constant", "wsd"] = option(
        "linear", "How the learning rate decays after warm-up. wsd holds it until --decay-steps."
    )
    decay_steps: int | None = option(
        None, "For wsd: the last steps, over which the rate falls. Default: 10% of all.", ge=0
    )
    warmup_steps: int | None = option(
        None,
        "Learning-rate warm-up steps. Default: 6% of all steps; 0 if the rate is constant.",
        ge=0,
    )
    warmup_ratio: float | None = option(
        None, "Warm-up as a share of all steps, in place of --warmup-steps.", ge=0, le=1
    )
    weight_decay: float | None = option(
        None, "Weight decay, for matrices only. Default: 0.01 for adamw, 0 for sgd.", ge=0
    )
    max_grad_norm: float = option(1.0, "Clip gradients to this norm; 0 turns clipping off.", ge=0)
    best_metric: str | None = option(
        None, "Export the checkpoint with the best value of this evaluation metric, not the last."
    )
    early_stopping: int | None = option(
        None, "Stop after this many evaluations without a new best (by default, of loss).", ge=1
    )
    exact: bool = option(False, "Make the weights bit-identical on any number of workers.")
    branch_from: PathText | None = option(
        None,
        "Start a new run from this checkpoint or run, with another length, schedule or mixture.",
        exclude_if=lambda location: location is None,
    )

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _parse_amount(cls, value: object) -> object:
        amount = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)([kmbt]?)", str(value).lower())
        return Decimal(amount[1]) * 1000 ** " kmbt".index(amount[2] or " ") if amount else value


class Losses(Options):
    """Loss"""

    similarity_scale: float = option(
        20.0, "For embedding: the factor on cosines in the softmax.", tasks=["embedding"], gt=0
    )
    dpo_beta: float = option(
        0.1, "For dpo: how tightly the model is held to the one it starts as.", tasks=["dpo"], gt=0
    )


class Recipe(
    Losses, Optimization, Batching, UnseenLabels, Columns, Encoding, TrainingData, ModelChoice
):
    """The recipe of a built-in task."""


class CustomSettings(Optimization, Batching):
    """The recipe of a user's own model, apart from the code and the data."""

    micro_batch_size: int | None = option(None, "Most rows in a forward pass. Default: 32.", ge=1)
    higher_is_better: bool | None = option(None, "Whether a higher best_metric is better.")
