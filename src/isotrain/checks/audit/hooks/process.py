"""The program that each watched worker runs: install the hooks, then run the script."""

import os
import pickle
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from isotrain.checks.audit.hooks.evaluating import Evaluations
from isotrain.checks.audit.hooks.files import FileGuard
from isotrain.checks.audit.hooks.launching import keep_to_these_workers
from isotrain.checks.audit.hooks.lightning import adapt_lightning
from isotrain.checks.audit.hooks.loaders import watch_loaders
from isotrain.checks.audit.hooks.noise import disable_dropout
from isotrain.checks.audit.hooks.state import WorkerState
from isotrain.checks.audit.hooks.training import Training
from isotrain.checks.audit.hooks.uploads import refuse_uploads
from isotrain.checks.audit.observations import Failure, WorkerSpec
from isotrain.workers.machine import accelerate_environment


def main(spec_file: str) -> NoReturn:
    spec: WorkerSpec = pickle.loads(Path(spec_file).read_bytes())
    threading.Thread(target=_exit_with_driver, args=(spec.driver,), daemon=True).start()
    state = WorkerState(spec)
    gpus = torch.cuda.device_count()
    if 0 < gpus < spec.workers:
        state.refuse(
            f"Each of {spec.workers} workers needs a GPU, and there are {gpus}. Lower "
            '--workers, or audit on the CPU by setting CUDA_VISIBLE_DEVICES="".'
        )
    os.environ.update(accelerate_environment("cuda" if gpus else "cpu"))

    keep_to_these_workers(state)
    refuse_uploads(state)
    adapt_lightning(state)
    watch_loaders(state)
    disable_dropout(state)
    evaluations = Evaluations(state)
    evaluations.install()
    Training(state, evaluations).install()
    FileGuard(state).install()
    failure = _run_script(state)
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()
    state.end(failure)


def _run_script(state: WorkerState) -> Failure | None:
    script = str(state.spec.script)
    sys.argv = [script, *state.spec.arguments]
    sys.path.insert(0, str(state.spec.script.parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            return Failure(f"It called sys.exit({leaving.code!r}).")
    except BaseException as error:
        # A script that calls next() on its loader gets StopIteration from a shortened epoch.
        if not (isinstance(error, StopIteration) and state.has_cut_an_epoch):
            epochs = [each.epoch for each in state.trace.evaluations if each.epoch]
            skipped = any(epoch.skipped_rows for epoch in epochs)
            return Failure(_without_hooks(error), after_skipping=skipped)
    return None


def _without_hooks(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parent), "<frozen runpy>"
    frames = [frame for frame in described.stack[:-1] if not frame.filename.startswith(ours)]
    described.stack[:-1] = frames
    return "".join(described.format())


def _exit_with_driver(driver: int) -> None:
    while psutil.pid_exists(driver):
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
