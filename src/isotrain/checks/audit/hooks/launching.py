"""Keep the script from starting workers or opening a port. The audit has started the workers."""

import itertools
import os
import re
import sys
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from isotrain.checks.audit.hooks.patching import Call, when_imported, wrap
from isotrain.checks.audit.hooks.state import WorkerState
from isotrain.errors import counted

_LAUNCHER = re.compile(
    r"(^|[/ ])(torchrun|mpirun|torch\.distributed\.(run|launch)|accelerate launch)( |$)"
)
_RAY = re.compile(r"(^|[/ ])(ray start|ray\.scripts\.scripts start|gcs_server|raylet)( |$)")
_OWN_RAY_NODE = "isotrain.workers.ray.private_node"
_OWN_TORCHRUN = "isotrain.workers.torchrun"
_AS_UNDER_TORCHRUN = (
    "Audit a script that trains in its own process, and takes RANK and WORLD_SIZE from the "
    "environment, as under torchrun."
)
_TAKE_THE_COUNT = "Read the count from WORLD_SIZE, or from an argument that you give as {workers}."
_STARTS_RAY = (
    "The script was stopped before it started Ray, whose workers the audit can't watch. Call the "
    "training function directly, or through isotrain.launch. If only the data needs Ray, start a "
    "cluster yourself and set RAY_ADDRESS."
)


def keep_to_these_workers(state: WorkerState) -> None:
    _use_file_store(state)
    _run_spawned_function_in_place(state)
    _refuse_other_launchers(state)
    when_imported(_OWN_TORCHRUN, _ignore_placement)


def _use_file_store(state: WorkerState) -> None:
    """Replace torch's TCPStore, which listens on every network interface, with a FileStore."""
    spec, numbers = state.spec, itertools.count()

    class Store(FileStore):
        def __init__(
            self, host_name: str = "", port: int = 0, world_size: Any = None, *_: Any, **__: Any
        ) -> None:
            if world_size not in (None, -1, spec.workers):
                state.refuse(
                    f"The script asks for a world size of {world_size}, but the audit runs "
                    f"{counted(spec.workers, 'worker')}. {_TAKE_THE_COUNT}"
                )
            super().__init__(str(spec.folder / f"store-{next(numbers)}"))

    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        vars(module)["TCPStore"] = Store


def _run_spawned_function_in_place(state: WorkerState) -> None:
    spec = state.spec

    def spawn(_: Call, fn: Call, args: Any = (), nprocs: int = 1, *rest: Any, **kw: Any) -> None:
        if nprocs != spec.workers:
            state.refuse(
                f"The script spawns {nprocs} processes, but the audit runs {spec.workers}. "
                + _TAKE_THE_COUNT
            )
        if not kw.get("join", rest[0] if rest else True):
            state.refuse("The script spawns its workers with join=False. Remove that option.")
        fn(spec.rank, *args)

    for name in ("spawn", "start_processes"):
        wrap(torch.multiprocessing, name, spawn)


def _refuse_other_launchers(state: WorkerState) -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
            return
        words = arguments[:1] if event == "os.system" else arguments[1]
        words = [words] if isinstance(words, str | bytes | os.PathLike) else words
        command = " ".join(map(os.fsdecode, words))
        if _RAY.search(command):
            state.refuse(_STARTS_RAY)
        if match := _LAUNCHER.search(command):
            state.refuse(f"The script runs {match[2]}. {_AS_UNDER_TORCHRUN}")

    def make_process(make: Call, process: BaseProcess, *args: Any, **kwargs: Any) -> None:
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        if getattr(target, "__module__", None) == "__main__":
            state.refuse(
                "The script starts processes of its own, which the audit can't watch. Use "
                f"torch.multiprocessing.spawn. Or: {_AS_UNDER_TORCHRUN}"
            )
        make(process, *args, **kwargs)

    def join_ray(join: Call, address: str | None = None, **options: Any) -> Any:
        if (address or os.environ.get("RAY_ADDRESS") or "local") == "local":
            state.refuse(_STARTS_RAY)
        return join(address, **options)

    def stop_ray(*_: Any, **__: Any) -> None:
        state.refuse(_STARTS_RAY)

    sys.addaudithook(on_event)
    wrap(BaseProcess, "__init__", make_process)
    when_imported("ray", lambda ray: wrap(ray, "init", join_ray))
    when_imported("ray.train.torch", lambda train: wrap(train.TorchTrainer, "fit", stop_ray))
    when_imported(_OWN_RAY_NODE, lambda node: wrap(node.PrivateNode, "__init__", stop_ray))


def _ignore_placement(torchrun: ModuleType) -> None:
    """Reset options such as `workers=4`, which isotrain's launcher refuses under torchrun."""

    def make(original: Call, launcher: Any, placement: Any) -> None:
        fields = type(placement).model_fields
        defaults = {name: fields[name].default for name in ("workers", "launcher", "address")}
        original(launcher, placement.model_copy(update=defaults))

    wrap(torchrun.TorchrunLauncher, "__init__", make)
