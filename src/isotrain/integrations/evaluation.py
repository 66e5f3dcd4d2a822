"""Evaluate each batch on one worker, and give every worker all the results in order."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from accelerate.utils import send_to_device

from isotrain.engine.seeds import generators_restored
from isotrain.engine.step import in_order
from isotrain.integrations.rows import RowReader
from isotrain.workers import group


def measure_all(reader: RowReader, measure: Callable[[Any, int], Any]) -> list[Any]:
    """`measure(batch, rows)` must not call a collective: some workers get fewer batches."""
    with generators_restored():
        own = {
            index: send_to_device(measure(batch, rows), "cpu")
            for index, batch, rows in reader.own_evaluation()
        }
    return in_order(group.gather(own))


def weighted_mean(means_and_weights: Iterable[tuple[Any, float]]) -> float:
    """Skip entries of weight 0, since a mean over no targets is NaN."""
    counted = [(float(mean), weight) for mean, weight in means_and_weights if weight]
    weights = sum(weight for _, weight in counted)
    return sum(mean * weight for mean, weight in counted) / weights if counted else math.nan
