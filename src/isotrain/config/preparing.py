"""The options of `isotrain prepare`, which may come from the config file of a training run."""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from isotrain.config.commands import Display, TrainOptions
from isotrain.config.layout import Placement
from isotrain.config.loading import load_options, read_config
from isotrain.config.options import Options, PathText, flag, option
from isotrain.config.reading import Reading
from isotrain.config.recipe import Columns, Names
from isotrain.config.registry import TaskName
from isotrain.config.trust import Trust
from isotrain.errors import InputError

_APART = "Prepare the held-out rows into a folder of their own, and give that to `isotrain train`"
FOR_TRAINING = {
    "mix": "Prepare each source into a folder of its own, with --train-data, and give those "
    "folders to `isotrain train` with --mix.",
    "eval_data": f"{_APART} as --eval-data. Few rows need no preparing at all.",
    "eval_split": f"{_APART} as --eval-data. To select them, use --train-split.",
    "eval_fraction": "A corpus holds every row. Give the option to `isotrain train`.",
    "output_dir": "Name the corpus's folder with --output.",
    **dict.fromkeys(
        ["device", "threads_per_worker", "stall_timeout"],
        "Each worker tokenises on one CPU core. Drop the option.",
    ),
}
"""Options that a user of `train` may well try, and what to do instead."""


class _Corpus(Options):
    """Corpus"""

    train_data: Any = option(None, "A file, folder, glob, URL or hub dataset.")
    train_split: str | None = option(None, "Split of a dataset to prepare. Default: train.")
    text_column: str | None = option(None, "The column of text. Inferred when unambiguous.")
    output: PathText = option(..., "Folder or URL for the corpus. Give it again to resume.")
    task: TaskName | None = option(None, "Only causal-lm can be prepared.")
    max_length: int | None = option(None, "The block size that training uses by default.", ge=2)


class _Tokenizer(Options):
    """Tokenizer"""

    model: PathText | None = option(None, "A model whose tokenizer to use. No weight is fetched.")
    tokenizer: PathText | None = option(None, "A tokenizer, in place of --model or of its own.")
    revision: str | None = option(None, "Branch, tag or commit of --model, or of a lone tokenizer.")
    add_tokens: Names | None = option(None, "Tokens to add to the vocabulary, separated by commas.")


class _Workers(Placement):
    """Workers"""

    workers: int | str | None = option(None, "Cores to use. Default: all, here or on the cluster.")


class PrepareOptions(Display, Reading, _Workers, Trust, _Tokenizer, _Corpus):
    passed_over = frozenset(TrainOptions.model_fields)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train_data is None:
            raise ValueError("--train-data is required")
        if self.model is None and self.tokenizer is None:
            raise ValueError("give --model or --tokenizer, to say how text becomes tokens")
        return self


class _AnyConfig(TrainOptions):
    output: Any = None


def load_prepare_options(
    config: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> PrepareOptions:
    """Like `load_options`, but what only training uses is passed over in the file."""
    given = {name: value for name, value in given.items() if value is not None}
    stored = read_config(config, _AnyConfig)
    misplaced = [name for name in FOR_TRAINING if name in given]
    if "mix" in stored and "train_data" not in given:
        misplaced.append("mix")
    if misplaced:
        raise InputError(f"{flag(misplaced[0])} is for training. {FOR_TRAINING[misplaced[0]]}")

    task = given.get("task") or stored.get("task")
    columns = [name for name in Columns.model_fields if name in stored and name != "text_column"]
    if task not in (None, "causal-lm") or (columns and not task):
        asked = f"the task is {task}" if task else f"{config} sets {columns[0]}"
        raise InputError(
            f"Only running text for causal-lm can be prepared, and {asked}. Give the files to "
            "`isotrain train` directly, which tokenises them once and keeps the tokens."
        )
    usable = PrepareOptions.model_fields.keys() - FOR_TRAINING.keys()
    if stored.keys() - usable:  # A training run's workers are devices, and not cores.
        usable.remove("workers")
    values = {name: value for name, value in stored.items() if name in usable}
    return load_options(PrepareOptions, None, values | given)
