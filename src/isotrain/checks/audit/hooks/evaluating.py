"""Watch evaluations: which rows they use, and how the workers combine their results."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.checks.audit.hooks.patching import Call, wrap
from isotrain.checks.audit.hooks.state import WorkerState
from isotrain.checks.audit.observations import Evaluation

_COLLECTIVES = {
    "sum": ("all_reduce", "reduce"),
    "gather": ("all_gather", "all_gather_into_tensor", "all_gather_single", "gather"),
    "objects": ("all_gather_object", "gather_object"),
    "barrier": ("barrier", "monitored_barrier", "send", "recv"),
}
_MAX_SUMMED_VALUES = 16


class Evaluations(TorchFunctionMode):
    """Groups the model's non-training calls between two steps into one Evaluation per loader."""

    def __init__(self, state: WorkerState) -> None:
        super().__init__()
        self._state = state
        self._open: list[Evaluation] = []
        self.in_model = False

    def install(self) -> None:
        for kind, names in _COLLECTIVES.items():
            for name in names:
                if hasattr(dist, name):
                    wrap(dist, name, partial(self._collective, kind))
        self.__enter__()  # type: ignore[no-untyped-call]

    def add_batch(self, rows: list[int]) -> None:
        state, epoch = self._state, self._state.current_epoch
        if epoch is not None and state.feeds_training(epoch):
            epoch = None
        if not self._open or self._open[-1].epoch is not epoch:
            self._open.append(Evaluation(len(state.trace.steps), epoch))
            state.trace.evaluations.append(self._open[-1])
        self._open[-1].batches.append(rows)

    def close(self) -> None:
        self._open = []

    def _collective(self, kind: str, collective: Call, *args: Any, **kwargs: Any) -> Any:
        for evaluation in [] if self.in_model else self._open:
            evaluation.collectives.add(kind)
            own = args[0] if args else kwargs.get("tensor")
            if kind == "sum" and isinstance(own, Tensor) and own.numel() <= _MAX_SUMMED_VALUES:
                evaluation.summed.update(own.reshape(-1).tolist())
        return collective(*args, **kwargs)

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
        if alike and "gather" in evaluation.collectives and len(part) < len(whole):
            cuts = evaluation.cuts.setdefault(len(evaluation.batches), set())
            cuts.add(len(whole) - len(part))
