"""The audit has started the workers. Keep the script from starting others, or opening a port."""

import itertools
import os
import re
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from isotrain.checks.audit.observing.patching import when_imported, wrap
from isotrain.checks.audit.observing.progress import Progress

_Call = Callable[..., Any]
_LAUNCHER = re.compile(
    r"(^|[/ ])(torchrun|mpirun|torch\.distributed\.(run|launch)|accelerate launch)( |$)"
)
_RAY = re.compile(r"(^|[/ ])(ray start|ray\.scripts\.scripts start|gcs_server|raylet)( |$)")
_OWN_RAY_NODE = "isotrain.workers.launchers.ray.private_node"
_AS_UNDER_TORCHRUN = (
    "Audit a script that trains in its own process, and takes RANK and WORLD_SIZE from the "
    "environment, as under torchrun."
)
_STARTS_RAY = (
    "The script was stopped before it started Ray, whose workers the audit can't watch. Call the "
    "training function directly, or through isotrain.launch. If only the data needs Ray, start a "
    "cluster yourself and set RAY_ADDRESS."
)


def keep_to_these_workers(progress: Progress) -> None:
    _meet_in_a_file(progress)
    _run_spawned_function_in_place(progress)
    _refuse_other_launchers(progress)
    when_imported("isotrain.workers.launchers.torchrun", _ignore_placement)


def _meet_in_a_file(progress: Progress) -> None:
    """torch's TCP store listens on every interface."""
    assignment, numbers = progress.assignment, itertools.count()

    class Store(FileStore):
        def __init__(
            self, host_name: str = "", port: int = 0, world_size: Any = None, *_: Any, **__: Any
        ) -> None:
            if world_size not in (None, -1, assignment.workers):
                progress.refuse(
                    f"The script asks for a group of {world_size} while the audit runs "
                    f"{assignment.workers}. Take the size from WORLD_SIZE, or from an argument "
                    "that you give as {workers}."
                )
            super().__init__(str(assignment.folder / f"store-{next(numbers)}"))

    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        vars(module)["TCPStore"] = Store


def _run_spawned_function_in_place(progress: Progress) -> None:
    assignment = progress.assignment

    def spawn(_: _Call, fn: _Call, args: Any = (), nprocs: int = 1, *rest: Any, **kw: Any) -> None:
        if nprocs != assignment.workers:
            progress.refuse(
                f"The script spawns {nprocs} processes while the audit runs {assignment.workers}. "
                "Take nprocs from WORLD_SIZE, or from an argument that you give as {workers}."
            )
        if not kw.get("join", rest[0] if rest else True):
            progress.refuse("The script spawns its workers with join=False. Leave that out.")
        fn(assignment.rank, *args)

    for name in ("spawn", "start_processes"):
        wrap(torch.multiprocessing, name, spawn)


def _refuse_other_launchers(progress: Progress) -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
            return
        words = arguments[:1] if event == "os.system" else arguments[1]
        words = [words] if isinstance(words, str | bytes | os.PathLike) else words
        command = " ".join(map(os.fsdecode, words))
        if _RAY.search(command):
            progress.refuse(_STARTS_RAY)
        if match := _LAUNCHER.search(command):
            progress.refuse(f"The script runs {match[2]}. {_AS_UNDER_TORCHRUN}")

    def make_process(make: _Call, process: BaseProcess, *args: Any, **kwargs: Any) -> None:
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        if getattr(target, "__module__", None) == "__main__":
            progress.refuse(
                "The script starts processes of its own, which the audit can't watch. Use "
                f"torch.multiprocessing.spawn. Or: {_AS_UNDER_TORCHRUN}"
            )
        make(process, *args, **kwargs)

    def join_ray(join: _Call, address: str | None = None, **options: Any) -> Any:
        if (address or os.environ.get("RAY_ADDRESS") or "local") == "local":
            progress.refuse(_STARTS_RAY)
        return join(address, **options)

    def stop_ray(*_: Any, **__: Any) -> None:
        progress.refuse(_STARTS_RAY)

    sys.addaudithook(on_event)
    wrap(BaseProcess, "__init__", make_process)
    when_imported("ray", lambda ray: wrap(ray, "init", join_ray))
    when_imported("ray.train.torch", lambda train: wrap(train.TorchTrainer, "fit", stop_ray))
    when_imported(_OWN_RAY_NODE, lambda node: wrap(node.PrivateNode, "__init__", stop_ray))


def _ignore_placement(torchrun: ModuleType) -> None:
    """isotrain's own launcher would refuse `workers=4` or `launcher="ray"` under torchrun."""

    def make(original: _Call, launcher: Any, placement: Any) -> None:
        fields = type(placement).model_fields
        defaults = {name: fields[name].default for name in ("workers", "launcher", "address")}
        original(launcher, placement.model_copy(update=defaults))

    wrap(torchrun.TorchrunLauncher, "__init__", make)
