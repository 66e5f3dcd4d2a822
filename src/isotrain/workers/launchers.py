"""Start N copies of a function: in this process, as local processes, under torchrun or on Ray."""

import os
import pkgutil

from isotrain.config.layout import Placement
from isotrain.system.imports import importing
from isotrain.workers.base import Launcher

LAUNCHERS = {
    "in-process": "isotrain.workers.in_process:InProcessLauncher",
    "local": "isotrain.workers.local:LocalLauncher",
    "torchrun": "isotrain.workers.torchrun:TorchrunLauncher",
    "ray": "isotrain.workers.ray.launcher:RayLauncher",
}


def open_launcher(placement: Placement, *, restartable: bool = False) -> Launcher:
    """Choose the launcher for `placement`. Use it in a `with` block.

    If `restartable`, even one worker gets its own process, so that the driver survives its death.
    So it does with a `stall_timeout`, since only another process can end a worker that is stuck.
    """
    if under_torchrun():
        name = "torchrun"
    elif placement.uses_ray:
        name = "ray"
    elif placement.worker_range == (1, 1) and not (restartable or placement.stall_timeout):
        name = "in-process"
    else:
        name = "local"
    with importing():
        kind: type[Launcher] = pkgutil.resolve_name(LAUNCHERS[name])
    return kind(placement)


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"))
