"""Combines the values that micro-batches pass to `self.log` into one value for the whole step."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning as L
from torchmetrics import Metric

from isotrain.integrations.rows import weighted_mean
from isotrain.integrations.steps import Pass
from isotrain.system.overrides import replaced
from isotrain.workers import group

_LOG = inspect.signature(L.LightningModule.log)
_NOT_FORWARDED = "self", "name", "value", "batch_size", "sync_dist_group"
_REDUCTIONS = {"sum": sum, "max": max, "min": min}


class StepLogs:
    def __init__(self, module: L.LightningModule) -> None:
        self._module = module
        self._records: list[tuple[int, str, Any, float, dict[str, Any]]] = []

    @contextmanager
    def recording(self, work: Pass) -> Iterator[None]:
        real_log = self._module.log

        def log(*args: Any, **kwargs: Any) -> None:
            given = _LOG.bind(self._module, *args, **kwargs).arguments
            if isinstance(given["value"], Metric):  # A Metric accumulates and syncs by itself.
                real_log(*args, **kwargs)
            elif work.micro_batch is not None:
                weight = given.get("batch_size")
                weight = work.targets if weight is None else float(weight)
                options = {k: v for k, v in given.items() if k not in _NOT_FORWARDED}
                value = given["value"]
                value = value.detach().clone() if hasattr(value, "detach") else value
                self._records.append((work.micro_batch, given["name"], value, weight, options))

        with ExitStack() as stack:
            stack.enter_context(replaced(self._module, "log", log))
            if work.micro_batch is None:
                stack.enter_context(_metrics_restored(self._module))
            yield

    def publish(self) -> None:
        """Log the combined values. All workers must call this together."""
        own: list[Any] = [
            (index, name, float(value), *rest) for index, name, value, *rest in self._records
        ]
        by_name = defaultdict(list)
        records = (record for share in group.gather(own) for record in share)
        for _, name, value, weight, options in sorted(records, key=lambda record: record[0]):
            by_name[name].append((value, weight, options))
        for name, entries in by_name.items():
            values, weights, (options, *_) = zip(*entries, strict=True)
            reduction = options.get("reduce_fx", "mean")
            reduce: Any = _REDUCTIONS.get(getattr(reduction, "__name__", str(reduction)).lower())
            if reduce or any(weights):
                value = (
                    reduce(values) if reduce else weighted_mean(zip(values, weights, strict=True))
                )
                # Together these tell Lightning neither to sync again nor to warn that it doesn't.
                options |= {"sync_dist": True, "rank_zero_only": True}
                self._module.log(name, value, batch_size=sum(weights), **options)


@contextmanager
def _metrics_restored(module: L.LightningModule) -> Iterator[None]:
    """Undo what a filler batch adds to the module's torchmetrics, and to its lists of outputs."""
    lists = [(value, len(value)) for value in vars(module).values() if isinstance(value, list)]
    states = [
        (metric, name, copy.copy(state) if isinstance(state, list) else state.clone())
        for metric in module.modules()
        if isinstance(metric, Metric)
        for name, state in metric.metric_state.items()
    ]
    yield
    for outputs, length in lists:
        del outputs[length:]
    for metric, name, state in states:
        setattr(metric, name, state)
