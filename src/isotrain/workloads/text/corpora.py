"""Use a corpus, which is tokens already, where a task would otherwise read rows."""

from collections.abc import Mapping

from isotrain.config.commands import TrainOptions
from isotrain.corpus.base import Corpus
from isotrain.corpus.blocks import Blocks
from isotrain.corpus.finding import open_corpus
from isotrain.data.readers.objects import ListTable
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.table import Table
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.models.source import Source
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from isotrain.workloads.text.tasks.choosing import max_length_of


def task_name(asked: str | None) -> str:
    if asked not in (None, CausalLanguageModel.name):
        raise InputError(
            f"A prepared corpus or a token file is running text for causal-lm, and the task is "
            f"{asked}. Give the original rows, or change --task."
        )
    return CausalLanguageModel.name


def stand_in(named: Mapping[str, str]) -> Table:
    """The table that a task is set up with when all of its data is tokens."""
    table = ListTable([{named.get("text", "text"): "Running text."}])
    table.name = "the corpus"
    return table


def open_blocks(
    train: Mapping[str, object],
    held_out: Mapping[str, object],
    task: Task,
    model: Source,
    options: TrainOptions,
    emit: Listener,
) -> list[dict[str, Blocks]]:
    """Open the training and the evaluation corpora. The former may set the task's block size."""
    splits = [
        (train, options.train_split, "--train-split"),
        (held_out, options.eval_split or HELD_OUT, "--eval-split"),
    ]
    opened = [
        {name: opened_for(task, source, split, flag, emit) for name, source in sources.items()}
        for sources, split, flag in splits
    ]
    for corpus in [*opened[0].values(), *opened[1].values()] if options.document_attention else ():
        stored = corpus.manifest.vocabulary
        if stored and stored.end_token != task.tokenizer.eos_token_id:
            raise InputError(
                f"--document-attention finds documents by {task.tokenizer.eos_token!r}, and those "
                f"of {corpus.name} end with another token. Give the --tokenizer that it was "
                "prepared with."
            )
    sizes = sorted({size for each in opened[0].values() if (size := each.manifest.block_size)})
    if sizes and options.max_length is None:
        if len(sizes) > 1:
            raise InputError(
                f"The corpora were prepared for blocks of {' and '.join(map(str, sizes))} tokens. "
                "Give --max-length, which applies to all of them."
            )
        task.settings.max_length = max_length_of(type(task), task.config, sizes[0], model)
    return [
        {name: corpus.blocks(task.settings.max_length) for name, corpus in each.items()}
        for each in opened
    ]


def opened_for(task: Task, source: object, split: str | None, flag: str, emit: Listener) -> Corpus:
    corpus = open_corpus(source, task.tokenizer, split, emit, flag)
    for note in corpus.notes:
        emit(Notice(note))
    return corpus
