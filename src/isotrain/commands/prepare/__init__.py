"""`isotrain prepare`: tokenise a source once, into a corpus that training reads where it lies.

Files are joined into *groups*, and a group's rows are cut into *pieces*, each of which becomes a
shard. Both depend only on the data. The layout decides only which worker takes which piece.
"""

from isotrain.config.preparing import PrepareOptions
from isotrain.errors import InputError
from isotrain.events import Listener
from isotrain.results import PrepareResult
from isotrain.system.imports import importing
from isotrain.system.overrides import environment
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.launchers import open_launcher, under_torchrun
from isotrain.workers.machine import usable_cores
from isotrain.workers.threads import requested_threads

_WORKER_MODULES = ["isotrain.commands.prepare.worker", "transformers.tokenization_utils_tokenizers"]


def prepare(options: PrepareOptions, emit: Listener) -> PrepareResult:
    if under_torchrun():
        raise InputError("prepare starts its own workers. Run it once, without torchrun.")
    cores = min(usable_cores(), requested_threads() or usable_cores())  # Each worker is one thread.
    workers = options.workers or (None if options.uses_ray else cores)
    placement = {"workers": workers, "device": "cpu", "threads_per_worker": 1}
    launcher = open_launcher(options.model_copy(update=placement))
    with (
        stopping_on_signals("Run the same command again to resume."),
        environment({"TOKENIZERS_PARALLELISM": "false"}),
        launcher.warming_up(_WORKER_MODULES),
    ):
        with importing():  # Only now, so that the driver's and the workers' imports overlap.
            from isotrain.commands.prepare.driver import run

        return run(options, launcher, emit)
