"""The options of each command, put together from the groups."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from isotrain.config.layout import Layout, Placement
from isotrain.config.options import Options, PathText, flag, option
from isotrain.config.reading import Reading
from isotrain.config.recipe import (
    Batching,
    Columns,
    CustomSettings,
    Encoding,
    Optimization,
    Recipe,
    UnseenLabels,
    Weights,
)
from isotrain.config.registry import TrackerNames
from isotrain.config.trust import Trust

Function = Callable[..., Any]


class Display(Options):
    """Output"""

    quiet: bool = option(False, "Show no progress and no notices.")


class Bookkeeping(Options):
    """Run folder"""

    output_dir: PathText | None = option(
        None, "Folder or URL for the run. Give the same one again to resume."
    )
    eval_steps: int | None = option(
        None, "Evaluate every N steps. Default: after each epoch. Always after the last step.", ge=1
    )
    save_steps: int | None = option(None, "Also save a checkpoint every N steps.", ge=1)
    save_minutes: float = option(10, "Save a checkpoint at least this often.", gt=0)
    keep_checkpoints: int = option(2, "Newest checkpoints to keep, besides the best.", ge=1)
    report_to: TrackerNames = option(
        None, "Also send the metrics to mlflow, tensorboard or wandb. Repeatable.", repeatable=True
    )


class _Training(Optimization):
    """Refuses settings that contradict each other. A stored recipe has them filled in instead."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("give --warmup-steps or --warmup-ratio, not both")
        if self.decay_steps is not None and self.lr_scheduler != "wsd":
            raise ValueError("--decay-steps is part of the wsd schedule; add --lr-scheduler wsd")
        if self.min_learning_rate and self.lr_scheduler == "constant":
            raise ValueError("a constant rate has no floor; drop --min-learning-rate")
        for name in ("adam_betas", "adam_epsilon") if self.optimizer != "adamw" else ():
            if getattr(self, name) != Optimization.model_fields[name].default:
                raise ValueError(f"{flag(name)} is for --optimizer adamw; drop one of the two")
        return self


class TrainOptions(Display, Reading, Layout, Bookkeeping, Trust, Recipe, _Training):
    needs_data: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_training_data(self) -> Self:
        if self.train_data is not None and self.mix:
            raise ValueError("give --train-data or --mix, not both; each --mix names one source")
        if self.train_data is None and not self.mix and self.needs_data:
            raise ValueError("--train-data is required")
        return self

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        if (self.best_metric or self.early_stopping or self.eval_steps) and not self.evaluates:
            raise ValueError(
                "--eval-steps, --best-metric and --early-stopping need rows to evaluate on; "
                "add --eval-data or --eval-fraction"
            )
        return self


class Trials(Options):
    """Verification"""

    steps: int = option(10, "Steps to train on each layout.", ge=4)


class VerifyOptions(Trials, TrainOptions):
    pass


class Planning(Options):
    """Planning"""

    device_memory: float | None = option(
        None,
        "GiB in each GPU, or in the machine that CPU workers share. Default: this machine's.",
        gt=0,
    )
    train_data: Any = option(None, "The data to train on. Default: rows of --max-length tokens.")


class PlanOptions(Planning, TrainOptions):
    needs_data: ClassVar[bool] = False


class TrainedModel(Options):
    """Model"""

    model: PathText = option(..., "A run, a checkpoint, an adapter, or a model's folder or name.")


class InferenceData(Options):
    """Data"""

    data: Any = option(None, "A file, folder, glob, URL or hub dataset.")
    split: str | None = option(None, "Split of a dataset to read. Default: validation, or test.")


class InferenceOptions(
    Display, Reading, Placement, Batching, Columns, Encoding, InferenceData, Trust, TrainedModel
):
    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if isinstance(self.workers, str):
            raise ValueError("only training is elastic; give --workers as one number")
        return self


class Generation(Options):
    """Generation"""

    max_new_tokens: int | None = option(None, "Most tokens in an answer. Default: by task.", ge=1)
    temperature: float = option(0.0, "Sampling temperature; 0 takes the likeliest token.", ge=0)
    top_k: int | None = option(
        None,
        "Sample from the N likeliest tokens. For predict's classes: list the N likeliest.",
        ge=1,
    )
    top_p: float = option(1.0, "Probability mass for nucleus sampling.", gt=0, le=1)
    seed: int = option(0, "Seed for sampling. It is combined with each row's position.", ge=0)

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.top_p < 1 and not self.temperature:
            raise ValueError("--top-p has no effect without sampling; add --temperature")
        return self


class MovedData(Options):
    """Inputs that have moved"""

    train_data: Any = option(None, "The data that the run trained on.")
    mix: Weights | None = option(None, "The run's PATH=WEIGHT sources, in order.", repeatable=True)


class Scoring(UnseenLabels):
    """Evaluation"""

    data: Any = option(
        None, "A file, folder, glob, URL or hub dataset. Default: the run's held-out rows."
    )
    errors: PathText | None = option(
        None, "A .csv, .tsv, .jsonl, .parquet or .xlsx file for the wrong rows, worst first."
    )
    generate: bool = option(
        False, "Generate each row's answer, and score it against the row's own."
    )


class EvaluateOptions(MovedData, Generation, Scoring, InferenceOptions):
    @model_validator(mode="after")
    def _check_data(self) -> Self:
        given = self.model_fields_set
        if self.data is not None and (moved := sorted(given & MovedData.model_fields.keys())):
            raise ValueError(f"{flag(moved[0])} finds the run's held-out rows; drop it, or --data")
        changing = given & {"split", *Columns.model_fields, *Encoding.model_fields}
        if self.data is None and changing:
            raise ValueError(
                f"the run's held-out rows are read as the run read them; drop "
                f"{flag(min(changing))}, or name the rows with --data"
            )
        if not self.generate and (unused := given & Generation.model_fields.keys()):
            raise ValueError(f"{flag(min(unused))} is for generated answers; add --generate")
        return self


class PredictionTarget(Options):
    """Prediction"""

    text: str | None = option(None, "One input to answer, in place of --data.")
    text_pair: str | None = option(None, "The second text, for a model of sentence pairs.")
    output: PathText | None = option(
        None,
        "A .csv, .tsv, .jsonl, .parquet or .xlsx file to write. Default: JSON Lines on stdout.",
    )


class PredictOptions(Generation, PredictionTarget, InferenceOptions):
    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.data is None) == (self.text is None):
            raise ValueError("give either --data or --text")
        if self.text_pair is not None and self.text is None:
            raise ValueError("--text-pair goes with --text; for a file, use --text-pair-column")
        return self


class ExportTarget(Options):
    """Export"""

    checkpoint: PathText = option(..., "A run, a checkpoint, an adapter or a model.")
    output: PathText = option(..., "A new folder for the model.")
    dtype: Literal["bf16", "fp16", "fp32"] | None = option(
        None, "The type of the weights. Default: fp32; a plain model's files are copied unchanged."
    )
    adapter_only: bool = option(False, "Write only the LoRA adapter, as a peft folder.")


class ExportOptions(Display, Trust, ExportTarget):
    pass


class ReplayTarget(Options):
    """Replay"""

    run: PathText = option(..., "The folder or URL of a run.")
    step: int = option(..., "The step to take again, counted from 1.", ge=1)
    micro_batch_tokens: int | None = option(
        None, "Most tokens in one forward pass. Default: as in training.", ge=1
    )


class MovedInputs(MovedData):
    """Inputs that have moved"""

    model: PathText | None = option(None, "The model that the run started from.")
    branch_from: PathText | None = option(None, "The checkpoint that the run is a branch of.")
    tokenizer: PathText | None = option(None, "The --tokenizer that the run was given.")
    chat_template: PathText | None = option(None, "The --chat-template that the run was given.")


class ReplayOptions(Display, Reading, Layout, Trust, MovedInputs, ReplayTarget):
    pass


class LaunchOptions(Display, Placement):
    output_dir: PathText | None = option(None, "Folder or URL for checkpoints, history and logs.")
    max_failures: int = option(0, "Start again this many times when a worker is lost.", ge=0)
    keep_checkpoints: int | None = option(None, "Newest checkpoints to keep. Default: all.", ge=1)


class CustomOptions(Display, Layout, Bookkeeping, CustomSettings, _Training):
    model: Any = option(None, "A function without arguments that builds the nn.Module.")
    train_data: Any = option(None, "A map-style dataset, a path, a DataFrame or a Ray Dataset.")
    eval_data: Any = option(None, "Data to evaluate on, in any form that train_data takes.")
    loss: Any = option(None, "loss(model, batch) returns (sum, count) or (sum, count, terms).")
    coupled_loss: Function | None = option(None, "A loss over the row tensors of a whole step.")
    collate: Function | None = option(None, "Makes a batch from a list of rows. Default: torch's.")
    metrics: Function | None = option(None, "Computes metrics from the loss's tensor terms.")
    optimizer: Any = option("adamw", "adamw, sgd, or a function from the model to an optimiser.")
    row_length: Function | None = option(None, "Returns a row's length, to batch by tokens.")
    dataloader_workers: int = option(0, "Processes that read ahead for each worker.", ge=0)

    @model_validator(mode="after")
    def _check_code(self) -> Self:
        if not callable(self.model) or (
            hasattr(self.model, "state_dict") and not isinstance(self.model, type)
        ):
            raise ValueError(
                f"with a loss of your own, model must be a function that builds the module, not "
                f"a {type(self.model).__name__}. Write model=lambda: MyModel(...)"
            )
        if not callable(self.loss) or hasattr(self.loss, "reduction"):
            raise ValueError(
                "a model of your own needs loss, a function from (model, batch) to the summed "
                "loss and the number of targets, such as lambda model, batch: "
                '(F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))'
            )
        if self.train_data is None:
            raise ValueError("give train_data: anything with __len__ and __getitem__")
        if self.gradient_checkpointing:
            raise ValueError(
                "a model of your own chooses what to recompute: drop gradient_checkpointing, and "
                "call torch.utils.checkpoint.checkpoint(..., use_reentrant=False) in its forward"
            )
        return self

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if not callable(self.optimizer) and self.optimizer not in ("adamw", "sgd"):
            raise ValueError(
                'give optimizer as "adamw", "sgd" or a function such as '
                "lambda model: torch.optim.RMSprop(model.parameters(), lr=1e-3)"
            )
        for name in ("learning_rate", "weight_decay"):
            if callable(self.optimizer) and getattr(self, name) is not None:
                raise ValueError(f"drop {name}, and set it in your optimizer function instead")
        return self

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        if self.row_length is None and self.micro_batch_tokens:
            raise ValueError("give row_length with micro_batch_tokens, or use micro_batch_size")
        if self.row_length is None and self.max_tokens:
            raise ValueError("give row_length with max_tokens, so that tokens can be counted")
        if self.row_length is not None and self.micro_batch_size:
            raise ValueError("with row_length, give micro_batch_tokens and not micro_batch_size")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        for name in ("metrics", "eval_steps", "best_metric", "early_stopping"):
            if getattr(self, name) is not None and self.eval_data is None:
                raise ValueError(f"add eval_data, without which {name} has no effect")
        by_loss = self.best_metric in (None, "loss", "eval_loss")
        if not by_loss and self.higher_is_better is None:
            raise ValueError(
                f"say which way {self.best_metric} improves, with higher_is_better=True or False"
            )
        if self.best_metric is None and self.higher_is_better is not None:
            raise ValueError("add best_metric, without which higher_is_better has no effect")
        return self
