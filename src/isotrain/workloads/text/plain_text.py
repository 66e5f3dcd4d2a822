"""Tell the readers whether a run learns from plain text, before its task has been chosen."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from isotrain.config.commands import InferenceOptions, TrainOptions
from isotrain.data.readers.objects import ListTable
from isotrain.data.readers.purpose import Purpose
from isotrain.errors import InputError
from isotrain.models.source import Source, load_config
from isotrain.workloads.text.images.costs import classifies_images
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from isotrain.workloads.text.tasks.choosing import read_settings, task_class
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.masked_lm import MaskedLanguageModel

_ONE_LINE = ListTable(["A line of plain text."])


def training_purpose(options: TrainOptions, find: Callable[..., Source]) -> Purpose:
    """`find` gets the model's small files, and is called only if a reader is in doubt."""

    @cache
    def config() -> Any:
        return load_config(find(options.model, options.revision, weights=False, option="--model"))

    plain = cache(partial(_takes_plain_text, options.task, options.named_columns(), config))

    def infers_masked_lm() -> bool:
        """An encoder still reads folders as classes and lines as labelled rows, where it can."""
        if options.task or options.named_columns().keys() - {"text"}:
            return False
        return MaskedLanguageModel.matches_data(ColumnGuesser(_ONE_LINE, {}), config())

    return Purpose(plain, infers_masked_lm, images=lambda: classifies_images(config()))


def inference_purpose(options: InferenceOptions, model: Source, *, labelled: bool) -> Purpose:
    config, saved = load_config(model), read_settings(model.folder)
    task = options.task or (saved.task if saved else None)
    plain = _takes_plain_text(task, options.named_columns(), lambda: config)
    plain |= task is None and MaskedLanguageModel.matches_model(config, None)
    classes = [] if plain else list((config.id2label or {}).values())
    tagger = any(name.endswith("TokenClassification") for name in config.architectures or [])
    may_tag = task == "token-classification" if task else tagger
    return Purpose(
        lambda: plain,
        images=lambda: classifies_images(config),
        predicting=not labelled,
        classes=classes,
        may_tag=may_tag,
        split_option="--split",
    )


def _takes_plain_text(task: str | None, named: dict[str, str], config: Callable[[], Any]) -> bool:
    """Whether one column of text is enough. The model's `config` is needed only without `task`."""
    try:
        guesser = ColumnGuesser(_ONE_LINE, named)
        if task:
            return bool(task_class(task).choose_columns(guesser, labelled=True))
    except InputError:
        return False
    loaded = config()
    has_head = any(name.endswith("Classification") for name in loaded.architectures or [])
    return CausalLanguageModel.supports(loaded) and not has_head
