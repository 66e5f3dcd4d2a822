"""Ray Train's `TorchTrainer`, and what runs in each of its workers."""

import gc
import itertools
import os
import pickle
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero

from isotrain.credentials import print_traceback
from isotrain.events import Event
from isotrain.system.failures import as_failure
from isotrain.system.imports import import_all
from isotrain.workers import machine
from isotrain.workers.base import Worker
from isotrain.workers.heartbeat import heartbeat_seconds, take_heartbeat
from isotrain.workers.ray.spec import AttemptSpec


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs.


@dataclass
class _OwnProcessGroup(BackendConfig):
    """Replaces `TorchConfig`, which listens on all interfaces and loads torch in the controller."""

    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def fit(spec: AttemptSpec, coordinator: Any) -> list[dict[str, Any]]:
    """Run the job once, and return the metrics that Ray Train recorded with each checkpoint."""
    from ray.train.torch import TorchTrainer

    trainer = TorchTrainer(
        lambda: RayWorker(spec, coordinator).work(),
        torch_config=_OwnProcessGroup(machine.BACKENDS[spec.shape.device_type]),  # type: ignore[arg-type]
        scaling_config=ray.train.ScalingConfig(
            num_workers=spec.workers,
            use_gpu=spec.shape.device_type == "cuda",
            resources_per_worker=spec.shape.resources,
        ),
        run_config=ray.train.RunConfig(
            name=spec.storage.name,
            storage_path=str(spec.storage.parent),
            # The driver decides what to retry. Ray Train would also retry users' exceptions.
            failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )
    return [metrics for _, metrics in trainer.fit().best_checkpoints or []]


class RayWorker(Worker):
    def __init__(self, spec: AttemptSpec, coordinator: Any) -> None:
        context = ray.train.get_context()
        self.rank, self.world_size = context.get_world_rank(), context.get_world_size()
        self._spec, self._coordinator = spec, coordinator
        self._stop = self._failed = False
        self._numbers = itertools.count(1)  # Checking in is message 0.
        self._shutting_down = threading.Event()

    def emit(self, event: Event) -> None:
        self._post("event", cloudpickle.dumps(event))

    def stop_requested(self) -> bool:
        return self._stop

    def report(self, metrics: Mapping[str, Any], checkpoint: str | None = None) -> None:
        pointer = None
        if checkpoint is not None and self.rank == 0:
            metrics = {**metrics, "checkpoint": checkpoint}
            folder = ray.get(self._coordinator.write_pointer.remote(checkpoint))
            pointer = ray.train.Checkpoint(folder)
        mode = ray.train.CheckpointUploadMode.NO_UPLOAD
        ray.train.report(dict(metrics), pointer, checkpoint_upload_mode=mode)

    def work(self) -> None:
        node = ray.get_runtime_context().get_node_id()
        job, self._stop = ray.get(self._coordinator.check_in.remote(self.rank, node))
        working = threading.current_thread()
        threading.Thread(target=self._send_heartbeats, args=(working,), daemon=True).start()
        try:
            gc.freeze()  # As on local workers, collections then skip the libraries' objects.
            import_all(["torch"])
            self._take_device()
            import_all(self._spec.modules)
            if self.world_size > 1:
                self._join_process_group()
            result = pickle.loads(job)(self)
            payload = cloudpickle.dumps(result if self.rank == 0 else None)
        except BaseException as error:
            print_traceback()
            failure = as_failure(error, f"Worker {self.rank}")
            self._failed = True
            self._post("failure", failure)
            # Stay connected, so that no peer fails with a connection error instead.
            self._shutting_down.wait()
            raise failure from None
        ray.get(self._post("result", payload))

    def _post(self, kind: str, content: object) -> Any:
        return self._coordinator.post.remote(self.rank, next(self._numbers), kind, content)

    def _send_heartbeats(self, working: threading.Thread) -> None:
        try:
            while True:
                answer = self._coordinator.heartbeat.remote(self.rank, take_heartbeat(working))
                self._stop, shutting_down = ray.get(answer)
                if shutting_down:
                    if not self._failed:
                        break
                    self._shutting_down.set()
                time.sleep(heartbeat_seconds(self._spec.stall_timeout))
        finally:
            os._exit(1)  # The driver has died or ended this attempt, so write nothing more.

    def _take_device(self) -> None:
        import torch

        context, shape = ray.train.get_context(), self._spec.shape
        os.environ.update(
            machine.accelerate_environment(shape.device_type),
            RANK=str(self.rank),
            WORLD_SIZE=str(self.world_size),
            LOCAL_RANK=str(context.get_local_rank()),
            LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
            NODE_RANK=str(context.get_node_rank()),
        )
        torch.set_num_threads(shape.threads)
        index = 0
        if shape.device_type == "cuda":
            from ray.train.torch import get_device

            index = get_device().index
        self.device = machine.claim_device(shape.device_type, index)
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(self.device)

    def _join_process_group(self) -> None:
        import torch.distributed as dist
        from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

        from isotrain.workers import meeting
        from isotrain.workers.agreement import require_same_libraries

        host = broadcast_from_rank_zero(ray.util.get_node_ip_address())
        os.environ["MASTER_ADDR"] = host
        store: Store
        if meeting.is_loopback(host):
            # All nodes are on this machine. A TCP store would listen on every interface.
            os.environ.update(machine.LOOPBACK_COLLECTIVES)
            store = FileStore(str(self._spec.storage / "store"), self.world_size)
        elif self.rank == 0:
            store = TCPStore(host, 0, self.world_size, is_master=True, wait_for_workers=False)
            broadcast_from_rank_zero(store.port)
        else:
            store = TCPStore(host, broadcast_from_rank_zero(0), self.world_size)
        meeting.choose_interface(store, self.rank, self.world_size, host)
        dist.init_process_group(
            machine.BACKENDS[self.device.type],
            store=store,
            rank=self.rank,
            world_size=self.world_size,
        )
        require_same_libraries()
