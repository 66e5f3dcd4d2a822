"""Run isotrain through its public functions, and record when each step ends.

    python ours.py FOLDER

For each trial in FOLDER/request.json, this writes every step's tokens and end time to result.json.
"""

import json
import shutil
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import isotrain
from isotrain.events import StepFinished
from isotrain.progress.lines import Lines
from isotrain.system.overrides import replaced

Steps = list[dict[str, float]]


class _Timed(isotrain.RunError):
    """Ends a run after its last step, before it saves."""


def train(request: dict[str, Any], trial: dict[str, Any], folder: Path) -> Steps:
    options = request["options"] | {"output_dir": folder / "run"} | trial.get("options", {})
    shutil.rmtree(options["output_dir"], ignore_errors=True)
    has_reference = options["task"] == "dpo"
    steps, last = [], options["max_steps"] + has_reference
    # A GPU reports a step once the next is queued. With a spare step, the last report is as late
    # as the first.
    options["max_steps"] += options["device"] == "cuda"
    options["save_minutes"] = 600  # isotrain's clock runs on while the program is suspended.

    def note(_lines: Lines, event: object) -> None:
        if isinstance(event, StepFinished) and len(steps) < last:
            steps.append({"tokens": event.record["tokens"], "ended": time.time()})
            if len(steps) == request["warm_up"]:
                (folder / "timed").touch()
            if len(steps) == last:
                (folder / "timed").unlink()
                if not request["saves"]:
                    raise _Timed

    with ExitStack() as stack:
        stack.enter_context(suppress(_Timed))
        stack.enter_context(replaced(Lines, "show", note))
        if has_reference:
            stack.enter_context(_timing_the_reference(steps, folder))
        if trial.get("blocking_saves"):
            stack.enter_context(_blocking_saves())
        isotrain.train(**options)
    return steps


def _timing_the_reference(steps: Steps, folder: Path) -> AbstractContextManager[object]:
    """An empty step takes the place of the warm-up, and ends as the reference pass starts."""
    from isotrain.workloads import reference

    def compute(*arguments: Any, real: Any = reference.compute_reference) -> Any:
        steps.append({"tokens": 0, "ended": time.time()})
        (folder / "timed").touch()
        return real(*arguments)

    return replaced(reference, "compute_reference", compute)


def _blocking_saves() -> AbstractContextManager[object]:
    from isotrain.engine.saving import Saver

    def save(self: Saver, *arguments: Any, real: Any = Saver.save, **more: Any) -> None:
        real(self, *arguments, **more)
        self.wait()

    return replaced(Saver, "save", save)


def predict(request: dict[str, Any], _trial: dict[str, Any], folder: Path) -> Steps:
    """Start timing once the model is loaded, as for the peer. This also times the file I/O."""
    from isotrain.commands import predict as job

    steps = []

    def load(self: Any, device: Any, real: Any = job.Loader.__call__) -> Any:
        loaded = real(self, device)
        (folder / "timed").touch()
        steps.append({"tokens": 0, "ended": time.time()})
        return loaded

    with replaced(job.Loader, "__call__", load):
        isotrain.predict(**request["options"], output=folder / "predictions.jsonl")
    (folder / "timed").unlink()
    return [*steps, {"tokens": request["tokens"], "ended": time.time()}]


def main() -> None:
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    run = train if "train_data" in request["options"] else predict
    results: list[Any] = [{"steps": run(request, trial, folder)} for trial in request["trials"]]
    if request["options"]["device"] == "cuda":
        import torch

        # Workers in other processes are not seen from here, and then this is 0.
        results[-1]["gpu_bytes"] = torch.cuda.max_memory_allocated()
    (folder / "result.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
