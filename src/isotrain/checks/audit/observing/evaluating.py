"""Watch evaluations: the rows, and how the workers put their results together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.checks.audit.observations import Evaluation
from isotrain.checks.audit.observing.patching import wrap
from isotrain.checks.audit.observing.progress import Progress

_EXCHANGES = {
    "sum": ("all_reduce", "reduce"),
    "gather": ("all_gather", "all_gather_into_tensor", "all_gather_single", "gather"),
    "objects": ("all_gather_object", "gather_object"),
    "barrier": ("barrier", "monitored_barrier", "send", "recv"),
}
_LARGEST_TALLY = 16


class Evaluations(TorchFunctionMode):
    """An evaluation is the model's calls outside training, between two steps, from one loader."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._open: list[Evaluation] = []
        self.in_model = False

    def install(self) -> None:
        for kind, names in _EXCHANGES.items():
            for name in names:
                if hasattr(dist, name):
                    wrap(dist, name, partial(self._exchange, kind))
        self.__enter__()  # type: ignore[no-untyped-call]

    def add_batch(self, rows: list[int]) -> None:
        progress, epoch = self._progress, self._progress.reading
        if epoch is not None and progress.feeds_training(epoch):
            epoch = None
        if not self._open or self._open[-1].epoch is not epoch:
            self._open.append(Evaluation(len(progress.trace.steps), epoch))
            progress.trace.evaluations.append(self._open[-1])
        self._open[-1].batches.append(rows)

    def close(self) -> None:
        self._open = []

    def _exchange(self, kind: str, exchange: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for evaluation in [] if self.in_model else self._open:
            evaluation.exchanges.add(kind)
            own = args[0] if args else kwargs.get("tensor")
            if kind == "sum" and isinstance(own, Tensor) and own.numel() <= _LARGEST_TALLY:
                evaluation.summed.update(own.reshape(-1).tolist())
        return exchange(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._open and not self.in_model and getattr(func, "__name__", "") == "__getitem__":
            self._note_cut(self._open[-1], args[0], result)
        return result

    @staticmethod
    def _note_cut(evaluation: Evaluation, whole: Tensor, part: Any) -> None:
        alike = isinstance(part, Tensor) and whole.ndim == part.ndim > 0
        if alike and "gather" in evaluation.exchanges and len(part) < len(whole):
            cuts = evaluation.cuts.setdefault(len(evaluation.batches), set())
            cuts.add(len(whole) - len(part))
