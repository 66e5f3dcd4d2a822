"""The options of each command, put together from the groups."""

from typing import Any, Self

from pydantic import model_validator

from isotrain.config.layout import Layout, Placement
from isotrain.config.options import Options, PathText, option
from isotrain.config.reading import Reading
from isotrain.config.recipe import Batching, Columns, Encoding, Recipe
from isotrain.config.registry import TrackerName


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
    report_to: TrackerName | None = option(None, "Also send the metrics to this tracker.")


class TrainOptions(Display, Reading, Layout, Bookkeeping, Recipe):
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


class TrainedModel(Options):
    """Model"""

    model: PathText = option(..., "A run, a checkpoint, a model folder or a model on the hub.")


class InferenceData(Options):
    """Data"""

    data: Any = option(None, "A file, folder, glob, URL or hub dataset.")
    split: str | None = option(None, "Split of a dataset to read. Default: validation, or test.")


class InferenceOptions(
    Display, Reading, Placement, Batching, Columns, Encoding, InferenceData, TrainedModel
):
    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if isinstance(self.workers, str):
            raise ValueError("only training is elastic; give --workers as one number")
        return self


class EvaluateOptions(InferenceOptions):
    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data is None:
            raise ValueError("--data is required: name the rows to evaluate on")
        return self


class Generation(Options):
    """Generation"""

    max_new_tokens: int | None = option(None, "Most tokens in an answer. Default: by task.", ge=1)
    temperature: float = option(0.0, "Sampling temperature; 0 takes the likeliest token.", ge=0)
    top_p: float = option(1.0, "Probability mass for nucleus sampling.", gt=0, le=1)
    seed: int = option(0, "Seed for sampling. It is combined with each row's position.", ge=0)


class PredictionTarget(Options):
    """Prediction"""

    text: str | None = option(None, "One input to answer, in place of --data.")
    text_pair: str | None = option(None, "The second text, for a model of sentence pairs.")
    output: PathText | None = option(
        None, "A .csv, .tsv, .jsonl or .parquet file to write. Default: JSON Lines on stdout."
    )


class PredictOptions(Generation, PredictionTarget, InferenceOptions):
    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.data is None) == (self.text is None):
            raise ValueError("give either --data or --text")
        if self.text_pair is not None and self.text is None:
            raise ValueError("--text-pair goes with --text; for a file, use --text-pair-column")
        if self.top_p < 1 and not self.temperature:
            raise ValueError("--top-p has no effect without sampling; add --temperature")
        return self


class ExportTarget(Options):
    """Export"""

    checkpoint: PathText = option(..., "A checkpoint, or a run to use its latest valid one.")
    output: PathText = option(..., "A new folder for the model.")


class ExportOptions(Display, ExportTarget):
    pass
