"""Evaluation that counts every row exactly once, on any number of workers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from isotrain.engine.coupling import gather_summaries
from isotrain.engine.feed import Feed
from isotrain.engine.order import Indices
from isotrain.engine.plan import pass_tokens
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.engine.step import add_up, in_order, out_of_memory_in
from isotrain.errors import InputError, PassTooLargeError
from isotrain.strategies.objective import Coupling, LossOutput, PassInfo
from isotrain.system.memory import is_out_of_memory
from isotrain.workers import group

Part = TypeVar("Part")


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """The mean over all targets. Each value in `terms` is such a mean too."""
    target_count: float
    terms: dict[str, float]
    outputs: dict[str, Tensor]
    """The loss's outputs for the whole dataset, on the CPU."""
    rows: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The dataset's rows, in the order of the outputs."""
    row_losses: Tensor | None = None
    """The summed loss of each of `rows`, if the loss gives it."""


def evaluate(
    forward: Callable[[Any, PassInfo], LossOutput],
    feed: Feed,
    *,
    cancelled: Callable[[], bool] = lambda: False,
    on_progress: Callable[[int], None] = lambda rows_done: None,
    splits: bool = False,
    coupling: Coupling | None = None,
) -> Evaluation | None:
    """All workers must call this, and all get the same result. It is None if any cancelled.

    With `splits`, a worker that runs out of memory repeats its window in smaller passes. In
    lockstep it can't, and raises PassTooLargeError. A `coupling` is applied to each window.
    """
    known_count = coupled_sum = 0.0
    results: list[LossOutput] = []
    rows: list[Indices] = []
    done = 0
    for window in range(1, feed.stream.steps_per_epoch + 1):
        own = None
        with torch.no_grad(), generators_restored():
            while own is None:
                own = _own_outputs(forward, feed, window, cancelled, splits=splits)
        on_cpu = {index: (places, _on_cpu(output)) for index, (places, output) in own.items()}
        gave_up, shares = zip(*group.gather((cancelled(), on_cpu)), strict=True)
        if any(gave_up):
            return None
        window_rows = feed.stream.draw(window).rows
        for places, output in in_order(shares):
            results.append(output)
            rows.append(window_rows[places])
        if coupling:
            summaries, _ = gather_summaries([*own.values()], len(window_rows), feed.device)
            with torch.no_grad(), generators_restored():
                seed_everything(feed.seed, "evaluation", "coupled", window)
                coupled_sum += float(coupling.loss(summaries).mean) * len(window_rows)
        if (counts := feed.examples.target_counts(window_rows)) is not None:
            known_count += float(counts.sum())
        on_progress(done := done + len(window_rows))

    counted, terms = add_up([(result.target_count, result.terms) for result in results])
    count, loss_sum = known_count or counted, sum(float(result.loss_sum) for result in results)
    loss = loss_sum / count if count else math.nan
    if coupling:
        loss += coupled_sum / done
        terms |= {coupling.logged_as: coupled_sum / done} if coupling.logged_as else {}
    joined = _joined(results)
    return Evaluation(loss, count, terms, joined, np.concatenate(rows), _row_losses(results))


def together(parts: Sequence[Evaluation]) -> Evaluation:
    """The evaluation of several datasets' rows, end to end."""
    if len(parts) == 1:
        return parts[0]
    counted = [part for part in parts if part.target_count]
    count, means = add_up(
        [
            (p.target_count, {n: v * p.target_count for n, v in (p.terms | {"": p.loss}).items()})
            for p in counted
        ]
    )
    outputs = _joined([LossOutput(torch.zeros(()), outputs=part.outputs) for part in parts])
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])
    rows = np.concatenate([start + part.rows for start, part in zip(starts, parts, strict=False)])
    return Evaluation(means.pop("", math.nan), count, means, outputs, rows, _row_losses(parts))


def by_source(
    parts: Mapping[str, Part], measure: Callable[[Part], dict[str, float]]
) -> dict[str, float]:
    """The metrics of each source that has a name, with that name in front of theirs."""
    named = {name: measure(part) for name, part in parts.items() if name}
    return {f"{name}_{metric}": named[name][metric] for name in named for metric in named[name]}


def _row_losses(parts: Sequence[LossOutput] | Sequence[Evaluation]) -> Tensor | None:
    losses = [part.row_losses for part in parts if part.row_losses is not None]
    return torch.cat(losses) if len(losses) == len(parts) else None


def _own_outputs(
    forward: Callable[[Any, PassInfo], LossOutput],
    feed: Feed,
    window: int,
    cancelled: Callable[[], bool],
    *,
    splits: bool,
) -> dict[int, tuple[Indices, LossOutput]] | None:
    """Run this worker's passes. Returns None if they must run again, in smaller sizes."""
    own = {}
    for planned, batch in feed.passes(window):
        # In lockstep, a worker that left early would keep the others waiting.
        if cancelled() and not feed.sharing.lockstep:
            break
        seed_everything(feed.seed, "evaluation", int(planned.draw.rows[0]))
        try:
            output = forward(batch, PassInfo(feed.device))
        except (MemoryError, RuntimeError) as error:
            if not (splits and is_out_of_memory(error)) or len(planned.places) == 1:
                raise
            lengths = feed.examples.lengths(planned.draw.rows)
            tokens = pass_tokens(lengths, packed=feed.sharing.packed)
            if feed.sharing.lockstep:
                raise PassTooLargeError(out_of_memory_in(tokens), max(1, tokens // 2)) from None
            feed.own_limit = tokens * 3 // 4
            return None
        if planned.index is not None:
            own[planned.index] = planned.places, output
    return own


def _on_cpu(output: LossOutput) -> LossOutput:
    outputs = {name: tensor.cpu() for name, tensor in output.outputs.items()}
    each = None if output.row_losses is None else output.row_losses.cpu()
    return LossOutput(output.loss_sum.cpu(), output.target_count, output.terms, outputs, each)


def _joined(results: Sequence[LossOutput]) -> dict[str, Tensor]:
    joined = {}
    for name in dict.fromkeys(name for result in results for name in result.outputs):
        if any(name in result.terms for result in results):
            raise InputError(
                f"The term {name!r} is a tensor of rows in one micro-batch and a single number in "
                "another. Keep its first axis: squeeze() drops it when there is one row."
            )
        try:
            joined[name] = torch.cat([r.outputs[name] for r in results if name in r.outputs])
        except RuntimeError as error:
            raise InputError(
                f"The term {name!r} can't be joined along its first axis for metrics: {error}. "
                "Flatten it in loss, or pad it to one shape."
            ) from None
    return joined
