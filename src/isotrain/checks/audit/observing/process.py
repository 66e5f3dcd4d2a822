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

from isotrain.checks.audit.observations import Assignment, Failure
from isotrain.checks.audit.observing.evaluating import Evaluations
from isotrain.checks.audit.observing.files import FileGuard
from isotrain.checks.audit.observing.launching import keep_to_these_workers
from isotrain.checks.audit.observing.lightning import adapt_lightning
from isotrain.checks.audit.observing.loaders import watch_loaders
from isotrain.checks.audit.observing.noise import silence_dropout
from isotrain.checks.audit.observing.progress import Progress
from isotrain.checks.audit.observing.training import Training
from isotrain.checks.audit.observing.uploads import refuse_uploads
from isotrain.workers.launchers.machine import accelerate_environment


def main(assignment_file: str) -> NoReturn:
    assignment: Assignment = pickle.loads(Path(assignment_file).read_bytes())
    threading.Thread(target=_follow_driver, args=(assignment.driver,), daemon=True).start()
    progress = Progress(assignment)
    gpus = torch.cuda.device_count()
    if 0 < gpus < assignment.workers:
        progress.refuse(
            f"Each of {assignment.workers} workers needs a GPU, and there are {gpus}. Lower "
            '--workers, or audit on the CPU by setting CUDA_VISIBLE_DEVICES="".'
        )
    os.environ.update(accelerate_environment("cuda" if gpus else "cpu"))

    keep_to_these_workers(progress)
    refuse_uploads(progress)
    adapt_lightning(progress)
    watch_loaders(progress)
    silence_dropout(progress)
    evaluations = Evaluations(progress)
    evaluations.install()
    Training(progress, evaluations).install()
    FileGuard(progress).install()
    failure = _run_script(progress)
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()
    progress.end(failure)


def _run_script(progress: Progress) -> Failure | None:
    script = str(progress.assignment.script)
    sys.argv = [script, *progress.assignment.arguments]
    sys.path.insert(0, str(progress.assignment.script.parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            return Failure(f"It called sys.exit({leaving.code!r}).")
    except BaseException as error:
        # A script that counts its own batches is surprised by a shortened epoch.
        if not (isinstance(error, StopIteration) and progress.has_cut_an_epoch):
            epochs = [each.epoch for each in progress.trace.evaluations if each.epoch]
            skipped = any(epoch.skipped_rows for epoch in epochs)
            return Failure(_without_hooks(error), after_skipping=skipped)
    return None


def _without_hooks(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parent), "<frozen runpy>"
    frames = [frame for frame in described.stack[:-1] if not frame.filename.startswith(ours)]
    described.stack[:-1] = frames
    return "".join(described.format())


def _follow_driver(driver: int) -> None:
    while psutil.pid_exists(driver):
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
