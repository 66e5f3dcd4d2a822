"""Stand in for the task and the rows when a run is sized without its data or its tokenizer."""

import copy
from typing import Any

import numpy as np

from isotrain.config.commands import TrainOptions
from isotrain.config.registry import TASKS
from isotrain.errors import InputError
from isotrain.models.building import Architecture
from isotrain.models.source import Source, fetch, load_tokenizer, with_code
from isotrain.workloads.text.forecast import Steps
from isotrain.workloads.text.images.costs import image_tokens
from isotrain.workloads.text.images.framing import load_framer
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import fit_to_tokenizer, max_length_of, task_class

_LIKELIEST = ("sft", "classification")
_MANY_STEPS = 10**6


def possible_tasks(options: TrainOptions, config: Any, model: Source) -> list[type[Task]]:
    """The tasks that the run could have, with the likeliest first."""
    names = [options.task] if options.task else dict.fromkeys([*_LIKELIEST, *TASKS])
    if options.from_scratch and not options.task:
        names = dict.fromkeys(["causal-lm", *names])
    if kinds := [kind for kind in map(task_class, names) if kind.supports(config)]:
        return kinds
    raise InputError(
        f"{model.name} is a {config.model_type} model, which can't do "
        f"{options.task or 'any task of isotrain'}. Choose another model, or another --task."
    )


def architecture_for(kind: type[Task], options: TrainOptions, config: Any) -> Architecture:
    if options.from_scratch and options.tokenizer:
        config = copy.deepcopy(config)
        source = fetch(options.tokenizer, weights=False, option="--tokenizer")
        source = with_code(source) if options.trust_remote_code else source
        fit_to_tokenizer(config.get_text_config(), load_tokenizer(source))
    return Architecture(kind.auto_class, config)


def full_steps(kind: type[Task], options: TrainOptions, config: Any, model: Source) -> Steps:
    """Steps in which every row is as long as a row may be."""
    if kind.reads_text:
        length = max_length_of(kind, config, options.max_length, model)
    else:
        length = image_tokens(config, load_framer(model).size)
    rows = options.global_batch_size or kind.defaults.global_batch_size
    total = options.max_steps or _MANY_STEPS
    return Steps([np.full(rows, length)], total, total)
