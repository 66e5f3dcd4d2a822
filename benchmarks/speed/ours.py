"""Run isotrain through its public functions, and record when each step ends.

    python ours.py REQUEST.json

For each of the request's `trials`, this writes every step's tokens and end time to its `result`.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import isotrain
from isotrain.events import StepFinished
from isotrain.progress.lines import Lines


def _torch_dropout(rate: float, _place: Any, _seeds: Any, _sizes: Any, like: Any) -> Any:
    return like.new_empty(like.shape).bernoulli_(1 - rate).div_(1 - rate)


def _without_cheap_dropout() -> ExitStack:
    stack = ExitStack()
    for module in ("packer", "attention"):
        stack.enter_context(
            mock.patch(f"isotrain.models.fast.{module}.dropout_factors", _torch_dropout)
        )
    return stack


def _without_first_token() -> AbstractContextManager[object]:
    from isotrain.models.fast.families import FAMILIES

    whole = replace(FAMILIES["bert"], first_token_from=None, padded_after="encoder.layer.5")
    return mock.patch.dict(FAMILIES, bert=whole)


def _returning(target: str, value: object) -> Callable[[], AbstractContextManager[object]]:
    return lambda: mock.patch(f"isotrain.{target}", return_value=value)


SWITCHES = {
    "sparse embedding gradients": _returning("strategies.ddp._make_embeddings_sparse", []),
    "output layer in chunks": _returning("models.fast.NextTokenLoss.suits", False),
    "no padding": _returning("models.fast.packer.Packer.suits", False),
    "cheaper dropout masks": _without_cheap_dropout,
    "last layer for one token": _without_first_token,
    "joined micro-batches": lambda: mock.patch(
        "isotrain.strategies.ddp.Replicated.may_join", False
    ),
    "products through oneDNN": _returning("models.fast.products.prefers_onednn", False),
}
"""Each turns one optimisation off. They patch only this process, so they need a single worker."""


class _Timed(isotrain.RunError):
    """Ends a run after its last step, before it saves."""


def train(
    options: dict[str, Any], trial: dict[str, Any], warm_up: int, saves: bool
) -> list[dict[str, float]]:
    steps = []

    def note(_lines: Lines, event: object) -> None:
        if isinstance(event, StepFinished):
            steps.append({"tokens": event.record["tokens"], "ended": time.time()})
            if len(steps) == options["max_steps"] and not saves:
                raise _Timed

    with ExitStack() as stack:
        stack.enter_context(suppress(_Timed))
        if options["device"] == "cuda":
            stack.enter_context(_waiting_after(warm_up))
        stack.enter_context(mock.patch.object(Lines, "show", note))
        for name in trial.get("without", []):
            stack.enter_context(SWITCHES[name]())
        if trial.get("blocking_saves"):
            stack.enter_context(_blocking_saves())
        isotrain.train(**options | trial.get("options", {}))
    return steps


def _waiting_after(warm_up: int) -> AbstractContextManager[object]:
    """On a GPU, a step is logged after the next has been queued, which would go untimed."""
    from isotrain.engine.step_logger import StepLogger

    added = count(1)

    def add(self: StepLogger, pending: Any, real: Any = StepLogger.add) -> Any:
        request = real(self, pending)
        return self.flush() if next(added) <= warm_up else request

    return mock.patch.object(StepLogger, "add", add)


def _blocking_saves() -> AbstractContextManager[object]:
    from isotrain.engine.saving import Saver

    def save(self: Saver, *arguments: Any, real: Any = Saver.save, **more: Any) -> None:
        real(self, *arguments, **more)
        self.wait()

    return mock.patch.object(Saver, "save", save)


def predict(options: dict[str, Any], tokens: int) -> list[dict[str, float]]:
    """Start timing once the model is loaded, as for the peer. This also times the file I/O."""
    from isotrain.commands import predict as job

    steps = []

    def load(self: Any, device: Any, real: Any = job._Loader.__call__) -> Any:
        loaded = real(self, device)
        steps.append({"tokens": 0, "ended": time.time()})
        return loaded

    with mock.patch.object(job._Loader, "__call__", load):
        isotrain.predict(**options)
    return [*steps, {"tokens": tokens, "ended": time.time()}]


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text())
    trials, result, saves = (request.pop(name) for name in ("trials", "result", "saves"))
    warm_up, _ = (request.pop(name, None) for name in ("warm_up", "steps_only"))
    if "train_data" not in request:
        folder, tokens = Path(request.pop("output_dir")), request.pop("tokens")
        results = [predict(request | {"output": folder.with_suffix(".jsonl")}, tokens)]
    else:
        results = []
        for trial in trials:
            shutil.rmtree(request["output_dir"], ignore_errors=True)
            results.append(train(request, trial, warm_up, saves))
    if request["device"] == "cuda":
        import torch

        # Workers in other processes are not seen from here.
        results[-1][-1]["gpu_bytes"] = torch.cuda.max_memory_allocated()
    Path(result).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
