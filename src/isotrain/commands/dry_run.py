"""`isotrain train --dry-run`: describe the data and the plan without training."""

from contextlib import ExitStack

import numpy as np

from isotrain.commands.branching import find_start
from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.corpus.blocks import Blocks
from isotrain.data.tokens import Tokens
from isotrain.engine.seeds import generators_restored
from isotrain.events import Event, Listener, Notice
from isotrain.system import library_logs
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workloads.branching import check_branch
from isotrain.workloads.recipe import describe_plan
from isotrain.workloads.text.preparation import TextPreparation
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tokenized import copies_in, stored, title_of

_MOST_LABELS = 20
_LONGEST_EXAMPLE = 3000


def dry_run(options: TrainOptions, emit: Listener) -> str:
    """Return the description. This starts no worker or Ray, and writes only the token cache."""
    notices: list[str] = []

    def keep_notices(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event.text)
        else:
            emit(event)

    with library_logs.captured(), generators_restored(), ExitStack() as cleanup:
        start, parent = find_start(options, None, keep_notices)
        preparation = TextPreparation(options, start, keep_notices, cleanup, downloads=False)
        record = preparation.read_data(InProcessLauncher(Placement()), cleanup)
        notices += check_branch(parent, record, preparation) if parent else []
        inputs, data = preparation.inputs, preparation.data
        first = next(iter(data.train.values())).read(np.arange(1))[0]
        example = inputs.task.describe_example(first)

    lines = [*notices, ""]
    for name, tokens in data.train.items():
        lines += _describe_tokens(title_of("Training", name), inputs.task, tokens)
    for name, tokens in data.held_out.items():
        lines += _describe_tokens(title_of("Evaluation", name), inputs.task, tokens)
        if len(tokens.input_hashes) and any(len(t.input_hashes) for t in data.train.values()):
            copies = copies_in(tokens, data.train).sum()
            lines.append(
                f"Overlap: {copies:,} evaluation rows have the same input as a training row."
            )
    lines.append(f"Plan: {describe_plan(preparation.describe_data(), record)}")
    if counts := inputs.task.label_counts():
        lines += ["", f"Labels ({len(counts):,}):", *_describe_counts(counts)]
    if len(example) > _LONGEST_EXAMPLE:
        example = f"{example[: _LONGEST_EXAMPLE // 2]} [...] {example[-_LONGEST_EXAMPLE // 2 :]}"
    return "\n".join([*lines, "", "The first example, with what is learnt in ⟦ ⟧:", example])


def _describe_tokens(title: str, task: Task, cache: Tokens) -> list[str]:
    if isinstance(blocks := stored(cache), Blocks):
        tokens = blocks.summary.tokens
        return [f"{title}: {tokens:,} tokens make {len(blocks):,} blocks of {blocks.size:,}."]
    lengths = task.lengths(cache, np.arange(len(cache)))
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    untouched = "" if cache.summary.tally.counts else " Nothing is truncated or skipped."
    return [
        f"{title}: {cache.summary.rows_used:,} rows make {len(cache):,} examples.{untouched}",
        f"  Tokens in an example: shortest {shortest}, median {median}, 95th percentile {high}, "
        f"longest {longest}.",
    ]


def _describe_counts(counts: dict[str, int]) -> list[str]:
    lines = [f"  {count:>9,}  {name!r}" for name, count in counts.items()]
    if len(lines) <= _MOST_LABELS:
        return lines
    half = _MOST_LABELS // 2
    return [*lines[:half], f"  {'...':>9}  {len(lines) - 2 * half:,} more", *lines[-half:]]
